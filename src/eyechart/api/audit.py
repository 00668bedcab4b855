"""`eyechart.audit`"""

from typing import Unpack

from eyechart.api.arguments import Paths, flatten_paths
from eyechart.api.keywords import AuditKeywords
from eyechart.auditing.checks import run_checks
from eyechart.auditing.inputs import AuditInput
from eyechart.auditing.issues import AuditResult
from eyechart.benchmarks.read_options import make_read_options
from eyechart.config.build import AuditSettings


def audit(*paths: Paths, **settings: Unpack[AuditKeywords]) -> AuditResult:
    """Check benchmarks or labeled images for defects, without a model.

    `settings` are the flags of `eyechart audit`. A benchmark with faults gives a result with `passed` false.
    Raises InputError only if a setting is invalid, a path does not exist, or no input can be read.
    """
    audit_settings = AuditSettings.from_keywords(settings)
    options = make_read_options(audit_settings)
    return run_checks(AuditInput(flatten_paths(paths), options), read_images=not audit_settings.skip_photos)

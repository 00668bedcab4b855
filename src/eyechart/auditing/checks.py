"""Run all checks of an audit."""

from eyechart.auditing import text_checks
from eyechart.auditing.blind_baselines import compute_blind_baselines
from eyechart.auditing.image_checks import ImageChecker
from eyechart.auditing.inputs import AuditInput
from eyechart.auditing.issues import AuditResult
from eyechart.auditing.label_balance import check_label_balance


def run_checks(inputs: AuditInput, *, read_images: bool) -> AuditResult:
    questions = inputs.questions
    baselines, baseline_issues = compute_blind_baselines(questions)
    image_checker = ImageChecker(inputs, read_files=read_images)
    issues = [
        *inputs.iter_issues(),
        *text_checks.check_duplicate_options(questions),
        *text_checks.check_duplicate_questions(questions),
        *text_checks.check_html_entities(questions),
        *check_label_balance(questions, inputs.labeled_images),
        *baseline_issues,
        *image_checker.iter_issues(),
    ]
    notes = [*inputs.notes, *image_checker.iter_notes()] if read_images else [*inputs.notes]
    if no_gold_count := questions["gold"].null_count():
        notes.append(f"The answer checks skipped {no_gold_count:,} questions without a gold answer.")
    faults = [issue for issue in issues if issue.severity == "fault"]
    return AuditResult(
        passed=not faults,
        questions=questions.height,
        photos=image_checker.image_count,
        photos_checked=image_checker.checked_count,
        faults=faults,
        warnings=[issue for issue in issues if issue.severity == "warning"],
        guessing=baselines,
        notes=notes,
    )

"""The HTML report: each image with its selected chains and its full tree."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import resources
from itertools import batched

from markupsafe import Markup, escape

from eyechart.estimates import Cell, ResultTable
from eyechart.files import write_atomically
from eyechart.reports.html.rendering import get_template_environment
from eyechart.reports.html.text import get_file_name, truncate_text
from eyechart.reports.html.thumbnails import make_thumbnails
from eyechart.synthesis.input_images import InputImage
from eyechart.synthesis.multiple_choice import get_drop_reason
from eyechart.synthesis.output_directory import SynthesisDirectory, SynthesisManifest
from eyechart.synthesis.outputs import get_output_chains
from eyechart.synthesis.tree import compute_chain_score

_IMAGES_PER_PAGE = 50
_MAX_LISTED_IMAGES = 200


def build_counts_table(manifest: SynthesisManifest) -> ResultTable:
    rows: list[list[Cell]] = [[split, manifest.images[split], manifest.chains[split]] for split in manifest.chains]
    steps = ", ".join(f"{count:,} {status}" for status, count in manifest.steps.items()) or "none"
    calls = f"{manifest.calls:,} for the search, {manifest.item_calls:,} for options"
    tokens = f"{manifest.input_tokens:,} in, {manifest.output_tokens:,} out"
    return ResultTable("Selected", ["", "Images", "Chains"], rows, f"Steps: {steps}. Calls: {calls}. Tokens: {tokens}.")


def write_report(directory: SynthesisDirectory, images: Sequence[InputImage], manifest: SynthesisManifest) -> None:
    """Write the pages, and delete the extra pages of a previous, longer report."""
    pages = list(batched(images, _IMAGES_PER_PAGE, strict=False))
    page_names = ["report.html", *(f"report-{number}.html" for number in range(2, len(pages) + 1))]
    render_page = partial(
        get_template_environment().from_string(_read_resource("synthesis", "page.html")).render,
        manifest=manifest,
        counts=build_counts_table(manifest),
        omissions=[*manifest.failed.items(), *manifest.left_out.items()][:_MAX_LISTED_IMAGES],
        page_names=page_names,
        style=Markup(_read_resource("reports.html", "templates/report.css") + _read_resource("synthesis", "page.css")),
        escape_text=lambda text: escape(truncate_text(text, 2000)),  # model output is exempt from path redaction
        get_file_name=get_file_name,
        compute_chain_score=compute_chain_score,
        get_drop_reason=partial(get_drop_reason, config=manifest.recipe),
    )
    for page_index, page_images in enumerate(pages):
        keys = [(image.path, image.file_digest) for image in page_images]
        thumbnails = make_thumbnails(keys, sys.maxsize) if manifest.thumbnails else {}
        entries = []
        for image, key in zip(page_images, keys, strict=True):
            tree = directory.read_tree(image)
            chains = get_output_chains(tree, image, manifest.recipe)
            selected_ids = {node.id for chain in chains for node in chain}
            entries.append((image, thumbnails.get(key), tree, chains, selected_ids))
        with write_atomically(directory.path / page_names[page_index]) as temporary_path:
            temporary_path.write_bytes(render_page(entries=entries, page_index=page_index).encode())
    number = len(pages) + 1
    while (stale_path := directory.path / f"report-{number}.html").is_file():
        stale_path.unlink()
        number += 1


def _read_resource(package: str, name: str) -> str:
    return resources.files(f"eyechart.{package}").joinpath(name).read_text(encoding="utf-8")

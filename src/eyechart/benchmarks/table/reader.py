"""Conversion of a table to questions: all rows are parsed first, since a question can depend on later rows."""

import logging
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from eyechart.benchmarks.table.answers import EncodingDetector, get_gold_index, parse_letter
from eyechart.benchmarks.table.image_cells import ImageCellReader
from eyechart.benchmarks.table.prompts import PromptFormatter, attach_images, has_yes_no_instruction
from eyechart.benchmarks.table.rotations import RotationDetector
from eyechart.benchmarks.table.row_parser import WITHHELD_ANSWERS, ParsedRow, parse_row
from eyechart.benchmarks.table.unused_columns import validate_unused_cells
from eyechart.benchmarks.table.yes_no import YesNoDetector, is_binary_answer
from eyechart.datasets.cells import format_metadata_cell
from eyechart.datasets.columns import (
    ANSWER_AS_VALUES,
    ColumnLayout,
    normalize_column_name,
    require_mapped_columns,
    resolve_layout,
    validate_roles,
)
from eyechart.datasets.options import ReadOptions
from eyechart.datasets.rows import has_pasted_images, read_rows
from eyechart.errors import InputError, RowError, SettingError, format_list
from eyechart.media.confinement import find_hub_snapshot
from eyechart.scoring.metrics.distractors import make_roles_extra
from eyechart.types import LETTERS, Question, QuestionKind

logger = logging.getLogger(__name__)

_BATCH_SIZE = 10_000
_ANSWER_SAMPLE_SIZE = 8
_SHARD_PATTERN = re.compile(r"(.*?)-?\d+-of-\d+(?:-[0-9a-f]+)?|(?:part-)?0\d{3,4}")

# Warnings about rows. The first three are omitted if they apply to every row.
_NO_ANSWER = "no answer"
_NO_IMAGE = "no image"
_NO_OPTIONS = "a letter answer but no options"
_NO_TEXT = "an empty question"
_EMPTY_OPTION = "an empty option, so later options shift by one letter"
_UNMARKED_IMAGE = "an image that is omitted because the text has no marker for it"


def read_questions(path: Path, options: ReadOptions, *, native: bool) -> Iterator[tuple[int, Question]]:
    """Yield the row number and question of each valid row. `native` applies the rules of the native format."""
    validate_roles(options.columns)
    if options.answer_as not in (None, *ANSWER_AS_VALUES):
        raise SettingError(f"--answer-as must be one of {', '.join(ANSWER_AS_VALUES)}, not {options.answer_as!r}")
    reader = _TableReader(path, options, native)
    reader.parse_rows()
    if reader.row_count:
        yield from reader.iter_questions()


def _format_index(cell: Any) -> str:
    """A spreadsheet may show an index with thousands separators and decimals."""
    text = format_metadata_cell(cell)
    match = None if text.isdecimal() else re.fullmatch(r"([\d,]+)(?:\.0+)?", text)
    return match[1].replace(",", "") if match else text


def _get_gold_letters(row: ParsedRow, encoding: int) -> str:
    letters = ""
    for position, candidates in enumerate(row.candidates):
        index = get_gold_index(row.answers[position], candidates, encoding)
        letters += LETTERS[index - row.options[:index].count("")]
    return letters if len(letters) == 1 else "".join(sorted(set(letters)))


class _TableReader:
    def __init__(self, path: Path, options: ReadOptions, native: bool) -> None:
        self.path = path
        self.options = options
        self.native = native
        self.image_reader = ImageCellReader(path, options.get_image_directory(path.stem), native)
        self.formatter = PromptFormatter(options.prompt_templates.get("native" if native else "table", {}))
        self.rotation_detector = RotationDetector()
        self.encoding_detector = EncodingDetector()
        self.batches: list[bytes] = []  # serialized ParsedRows, in a quarter of the memory of objects
        self.row_count = 0
        self.layouts: dict[tuple[str, ...], ColumnLayout] = {}
        self.answer_sample: set[str] = set()
        self.answer_checksum = 0
        self.has_binary_answers = False
        self.multiselect_types: set[str] = set()  # the values of `question_type` that have a gold of several options
        self.chains: defaultdict[str, list[tuple[int | None, int]]] = defaultdict(list)  # (step, row number)
        self.id_counts: Counter[str] = Counter()
        self.warning_rows: defaultdict[str, list[int]] = defaultdict(list)

    def parse_rows(self) -> None:
        batch: list[ParsedRow] = []
        mapped_roles = set(self.options.columns)
        row_number = None
        try:
            for row_number, cells in read_rows(self.path, self.options.columns, self.options.encoding):
                if not any(cells.values()):
                    continue
                cells.pop("", None)
                names = tuple(cells)
                try:
                    layout = self.layouts.get(names)
                    if layout is None:
                        layout = self.layouts[names] = resolve_layout(names, self.options.columns)
                    row = parse_row(row_number, cells, layout, self.image_reader, self.options)
                    self._record_row(row, layout, cells)
                except RowError as error:
                    if not self.layouts:  # invalid columns affect the entire file
                        raise
                    self.options.on_row_error(error.add_location(self.path, row_number))
                    continue
                if layout.unused or len(layout.images) > 1:
                    validate_unused_cells(row, cells, layout, mapped_roles)
                batch.append(row)
                if len(batch) == _BATCH_SIZE:
                    self.batches.append(msgspec.msgpack.encode(batch))
                    batch.clear()
        except RowError as error:
            raise error.add_location(self.path, row_number) from error
        self.batches.append(msgspec.msgpack.encode(batch))

    def _record_row(self, row: ParsedRow, layout: ColumnLayout, cells: dict[str, Any]) -> None:
        index = group = ""
        if layout.index or layout.g_index:  # first, so that an invalid row records nothing
            index, group = (_format_index(cells.get(column)) for column in (layout.index, layout.g_index))
        self.row_count += 1
        if not row.id:
            row.id = f"{self.path.stem}-{self.row_count}"
        elif normalize_column_name(layout.id) == "question_id":  # in MME, both questions about an image share it
            self.id_counts[row.id] += 1
            if self.id_counts[row.id] > 1:
                row.id += f"#{self.id_counts[row.id]}"
        if layout.index or layout.g_index:
            self.image_reader.register_row(index, row.images)
            if row.options:
                self.rotation_detector.add_row(row, index, group)
        if row.chain:
            self.chains[row.chain].append((row.step, row.number))
        if row.answers:
            answer = row.answers[0]
            self.answer_checksum = zlib.crc32(answer.encode(), self.answer_checksum)
            if row.candidates:
                for position, candidates in enumerate(row.candidates):
                    self.encoding_detector.add_answer(row.number, row.answers[position], candidates)
                if len(row.candidates) > 1:
                    self.multiselect_types.add(row.tags.get("question_type", ""))
            elif is_binary_answer(answer):
                self.has_binary_answers = True
            elif len(answer) == 1 and answer in LETTERS:
                self.warning_rows[_NO_OPTIONS].append(row.number)
            if len(self.answer_sample) < _ANSWER_SAMPLE_SIZE:
                self.answer_sample.add(answer)
        else:
            self.warning_rows[_NO_ANSWER].append(row.number)
        if not row.text:
            self.warning_rows[_NO_TEXT].append(row.number)
        if not any(row.images) and not (self.native and layout.images):
            self.warning_rows[_NO_IMAGE].append(row.number)
        if "" in row.options:
            self.warning_rows[_EMPTY_OPTION].append(row.number)

    def iter_questions(self) -> Iterator[tuple[int, Question]]:
        is_test_split = self._is_test_split()
        self._validate_columns()
        encoding = self.encoding_detector.select_encoding(self.path, self.options.answer_as, self.native)
        step_indices = self._compute_step_indices()
        vocabulary = self._make_vocabulary_name()
        try:
            rotations = self.rotation_detector.find_rotations(self.image_reader.resolve_paths)
        except RowError as error:
            raise error.add_location(self.path, None) from error
        yes_no_detector = None
        if self.has_binary_answers:
            yes_no_detector = YesNoDetector(self.path, self._iter_rows(), self.options.answer_as)
        for row in self._iter_rows():
            if is_test_split:
                row.answers = []
                row.candidates = []
            try:
                question = self._build_question(row, encoding, yes_no_detector)
            except RowError as error:
                self.options.on_row_error(error.add_location(self.path, row.number))
                continue
            question.vocabulary = row.vocabulary or vocabulary
            if row.id in rotations:
                question.rotation, question.base = rotations[row.id]
            if row.chain:
                question.chain = row.chain
                question.step = step_indices[row.number]
                question.lead = self.formatter.get_context_prefix(row.text)
                question.tags.setdefault("level", str(question.step + 1))
            yield row.number, question
        is_partial = _SHARD_PATTERN.fullmatch(self.path.stem) and not self.path.stem.endswith("-of-00001")
        if is_partial and self.rotation_detector.has_large_index:
            logger.warning(
                "%s: rotations are matched within one file; merge the shards to score them together", self.path
            )
        for warning, row_numbers in self.warning_rows.items():
            if len(row_numbers) < self.row_count or warning in (_NO_TEXT, _EMPTY_OPTION, _UNMARKED_IMAGE):
                logger.warning("%s: rows with %s: %s", self.path, warning, format_list(row_numbers))

    def _iter_rows(self) -> Iterator[ParsedRow]:
        decoder = msgspec.msgpack.Decoder(list[ParsedRow])
        return (row for batch in self.batches for row in decoder.decode(batch))

    def _build_question(self, row: ParsedRow, encoding: int, yes_no_detector: YesNoDetector | None) -> Question:
        options = tuple(filter(None, row.options))
        kind: QuestionKind = "short"
        instruction_kind: QuestionKind = "short"
        references = row.answers
        if options:
            is_multiselect = row.tags.get("question_type", "") in self.multiselect_types
            kind = instruction_kind = "multiselect" if is_multiselect else "choice"
            references = [_get_gold_letters(row, encoding)] if references else []
        elif not references:
            kind = instruction_kind = "yesno" if has_yes_no_instruction(row.text) else "short"
        elif yes_no_detector:
            words, has_instruction = yes_no_detector.parse_answers(row)
            instruction_kind = "yesno" if has_instruction else "short"
            references = words or references
            if len(set(words)) == 1:  # annotators who disagree remain the references of a short answer
                kind = "yesno"
                references = words[:1]
        question = Question(
            id=row.id,
            prompt=self.formatter.format_prompt(
                row.text, row.hint, instruction_kind, 0 if row.has_inline_options else len(options)
            ),
            kind=kind,
            gold=references[0] if references else None,
            accepted=tuple(references[1:]),
            options=options,
            system=row.system or None,
            tags=row.tags,
            cluster=row.cluster,
            extra=make_roles_extra(row.option_roles),
        )
        images = self.image_reader.resolve_paths(row.images)
        # An unmarked image in a numbered column may belong to the answer's explanation.
        attach_images(question, images, only_marked=row.has_numbered_images)
        if row.has_numbered_images and not set(images) <= {"", *question.images}:
            self.warning_rows[_UNMARKED_IMAGE].append(row.number)
        return question

    def _is_test_split(self) -> bool:
        if len(self.answer_sample) != 1 or not self.answer_sample <= WITHHELD_ANSWERS:
            return False
        candidates = self.encoding_detector.counts
        return max(map(max, candidates)) < 0 if candidates else self.row_count > 1

    def _validate_columns(self) -> None:
        mapping = self.options.columns
        all_names = list(dict.fromkeys(name for names in self.layouts for name in names))
        require_mapped_columns(self.path, mapping, all_names)
        unused_names = list(dict.fromkeys(name for layout in self.layouts.values() for name in layout.unused))
        is_text_only = len(self.warning_rows.get(_NO_IMAGE, ())) == self.row_count
        if is_text_only and "images" not in mapping and has_pasted_images(self.path):
            raise InputError("pasted images cannot be read; put their paths in an `image` column", path=self.path)
        has_letters = self.answer_sample and all(0 <= parse_letter(answer) < 6 for answer in self.answer_sample)
        if has_letters and len(unused_names) > 1 and not self.encoding_detector.counts and "options" not in mapping:
            raise InputError(
                f"the answers are letters, but no option column was recognized among {format_list(unused_names, 30)}. "
                "Pass --column options=FIRST,SECOND; if the table has no options, pass --column options=",
                path=self.path,
            )
        if unused_names and (self.native or is_text_only or not self.answer_sample):
            logger.warning("%s: unused columns: %s. Map one with --column", self.path, format_list(unused_names))

    def _compute_step_indices(self) -> dict[int, int]:
        """Return each row's index in its chain by row number, in the order of `step` or else of the file."""
        step_indices: dict[int, int] = {}
        for chain, members in self.chains.items():
            if any(step is not None for step, _ in members):
                seen_steps = set()
                for step, row_number in members:
                    if step is None or step in seen_steps:
                        message = f"each row of the chain {chain!r} must have a distinct step"
                        raise InputError.from_location(self.path, row_number, message)
                    seen_steps.add(step)
                members.sort()
            step_indices |= {row_number: index for index, (_, row_number) in enumerate(members)}
        return step_indices

    def _make_vocabulary_name(self) -> str:
        """The shards of a split share a name. Otherwise a checksum distinguishes files with the same stem."""
        shard_match = _SHARD_PATTERN.fullmatch(self.path.stem)
        if not shard_match:
            return f"{self.path.stem}-{self.answer_checksum:08x}"
        directory = Path(self.path.parent.name)
        if root := find_hub_snapshot(self.path):
            directory = root.parent.parent.name.removeprefix("datasets--") / self.path.parent.relative_to(root)
        return (directory / (shard_match[1] or "")).as_posix()

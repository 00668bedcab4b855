"""Assignment of columns to roles such as `question`, by their aliases or by the user's `mapping` (role -> name).

A column's key is its normalized name.
"""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from msgspec import Struct

from eyechart.errors import InputError, RowError, SettingError, format_list
from eyechart.files import read_toml
from eyechart.types import LETTERS

ANSWER_ENCODINGS = ("letter", "index", "index1", "text")  # how an answer identifies an option
ANSWER_AS_VALUES = (*ANSWER_ENCODINGS, "yesno")

# The keys that are recognized for each role, in order of precedence.
_ALIASES = {
    "id": ("id", "index", "idx", "question_id", "qid", "pid", "uid"),
    "question": ("question", "question_text", "query", "prompt", "问题", "题目"),
    "images": (
        *("decoded_image", "images", "image", "img", "picture", "photo", "图片"),
        *("image_path", "image_paths", "img_path", "image_file", "image_name", "image_url", "file_name", "filename"),
    ),
    "options": ("options", "choices", "option", "选项"),
    "answer": ("answer", "answers", "correct_answer", "gt_answer", "ground_truth", "gold", "gt", "label", "答案"),
    "hint": ("hint",),
    "tags": ("tags", "tag"),
    "chain": ("chain", "chain_id"),
    "step": ("step",),
    "cluster": ("cluster",),
    "system": ("system", "system_prompt"),
    "vocabulary": ("vocabulary",),
    "g_index": ("g_index",),
    "option_roles": ("option_roles",),
    "context": (),
    "ignore": (),
}
_TAG_KEYS = (
    *("category", "l2_category", "split", "subject", "topic", "task", "sub_task", "subfield", "domain"),
    *("question_type", "data_type", "level", "difficulty", "lang", "language"),
)
_RESULT_KEYS = {"prediction", "pred", "reply", "response", "model_answer", "model_output", "model_response", "resps"}
_MULTI_COLUMN_ROLES = ("images", "options", "tags", "ignore")
_OPTION_KEY_PATTERN = re.compile(r"(?:option|choice|opt|选项)_?([a-z]|\d{1,2})|([a-z])")
_IMAGE_KEY_PATTERN = re.compile(r"(?:image|img)_?(\d{1,3})")


class ColumnLayout(Struct, kw_only=True):
    """The column name for each role, or "" if there is none."""

    id: str
    question: str
    options: str
    answer: str
    hint: str
    context: str
    tags: str
    chain: str
    step: str
    cluster: str
    system: str
    vocabulary: str
    option_roles: str
    index: str  # referenced by other rows, even if another column is the id
    g_index: str
    full_prompt: str  # a `prompt` or `query` column in addition to the question
    images: list[str]  # the first non-empty cell is used
    image_columns: list[str]  # one per image
    option_columns: list[str]  # one per option
    tag_columns: dict[str, str]
    unused: list[str]


@lru_cache(maxsize=4096)
def normalize_column_name(name: str) -> str:
    """Return `name` in snake case."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return re.sub(r"[\W_]+", "_", words).strip("_").casefold()


def detect_roles(names: Sequence[str], mapping: Mapping[str, str]) -> set[str]:
    keys = set(map(normalize_column_name, names))
    roles = {role for role, aliases in _ALIASES.items() if keys.intersection(aliases)}
    roles |= {role for role, name in mapping.items() if name and normalize_column_name(name) in keys} - {"ignore"}
    if len(_find_option_keys(keys)) > 1:
        roles.add("options")
    return roles | {"images" for key in keys if _IMAGE_KEY_PATTERN.fullmatch(key)}


def has_question_columns(names: Sequence[str]) -> bool:
    """Whether `names` include a question and an answer, options or images, but no result column."""
    roles = detect_roles(names, {})
    return "question" in roles and bool(roles & {"answer", "options", "images"}) and not _has_result_column(names)


def has_native_columns(names: Sequence[str]) -> bool:
    """Whether `names` include `question`, but no alias and no result column."""
    other_names = [name for name in names if not _ALIASES.get(name)]
    return "question" in names and not detect_roles(other_names, {}) and not _has_result_column(names)


def _has_result_column(names: Sequence[str]) -> bool:
    return not _RESULT_KEYS.isdisjoint(map(normalize_column_name, names))


def resolve_layout(names: Sequence[str], mapping: Mapping[str, str]) -> ColumnLayout:
    """Assign `names` to roles. Raise RowError if the question is missing or a name is duplicated or misspelled."""
    by_key = {normalize_column_name(name): name for name in names}
    mapped = {
        role: [by_key.get(normalize_column_name(name), "") for name in _split_names(role, value, by_key)]
        for role, value in mapping.items()
    }
    mapped_names = {name for columns in mapped.values() for name in columns}
    unmapped = {key: name for key, name in by_key.items() if name not in mapped_names}
    candidates = {role: [unmapped[key] for key in aliases if key in unmapped] for role, aliases in _ALIASES.items()}
    candidates["id"] = [by_key[key] for key in _ALIASES["id"] if key in by_key]  # may also be the chain or cluster
    candidates |= mapped
    ignored_names = candidates.pop("ignore")
    candidates["id"] = [name for name in candidates["id"] if name not in ignored_names]
    by_role = {role: columns[0] if columns else "" for role, columns in candidates.items() if role != "images"}
    if not by_role["question"]:
        raise RowError(
            f"no question column was recognized among {format_list(names, 30)}. "
            "Pass --column question=NAME, and likewise for `images`, `options` and `answer`"
        )

    option_columns = [] if "options" in mapping else [unmapped.get(key, "") for key in _find_option_keys(unmapped)]
    if len(mapped.get("options", ())) > 1:
        option_columns = mapped["options"]
        by_role["options"] = ""
    image_columns = [] if "images" in mapping else _find_image_columns(unmapped)
    if len(mapped.get("images", ())) > 1:
        image_columns = mapped["images"]
    tag_columns = {key: name for key, name in unmapped.items() if key in _TAG_KEYS}
    if "tags" in mapping:
        tag_columns |= {normalize_column_name(name): name for name in mapped["tags"] if name}
        by_role["tags"] = unmapped.get("tags", "")
    by_role["index"] = by_key.get("index", "")
    prompt_names = [unmapped[key] for key in ("prompt", "query") if key in unmapped and "question" not in mapping]

    used_names = {*by_role.values(), *candidates["images"], *option_columns, *image_columns, *tag_columns.values()}
    for name in names:
        last_name = by_key[normalize_column_name(name)]
        if last_name != name and last_name in used_names:
            raise RowError(f"the table has two columns named `{name.strip()}`")
    unused_names = [name for name in names if name not in used_names and name not in ignored_names]
    present_roles = {*mapping, *detect_roles(names, mapping)}
    for name in unused_names:
        role = _find_misspelled_role(normalize_column_name(name))
        if role and role not in present_roles:
            raise RowError(f"`{name}` looks like a misspelling of `{role}`. {format_mapping_hint(role, name)}")
    return ColumnLayout(
        **by_role,
        full_prompt=next((name for name in prompt_names if name != by_role["question"]), ""),
        images=[name for name in candidates["images"] if name not in image_columns],
        image_columns=image_columns,
        option_columns=option_columns,
        tag_columns=tag_columns,
        unused=unused_names,
    )


def format_mapping_hint(role: str, name: str) -> str:
    return f"Rename it or pass --column {role}={name}; if the table has no {role}, pass --column {role}="


def validate_roles(mapping: Mapping[str, str]) -> None:
    for role, name in mapping.items():
        if role not in _ALIASES:
            raise SettingError(f"--column {role}={name}: the name before = must be one of {', '.join(_ALIASES)}")


def require_mapped_columns(path: Path, mapping: Mapping[str, str], names: Sequence[str]) -> None:
    keys = set(map(normalize_column_name, names))
    for role, value in mapping.items():
        if role == "ignore":  # only some files of a run may have the column
            continue
        for name in _split_names(role, value, keys):
            if normalize_column_name(name) not in keys:
                message = f"the table has no column `{name}` for {role}, only {format_list(names, 30)}"
                raise InputError.from_location(path, None, message)


def _split_names(role: str, value: str, keys: Collection[str]) -> list[str]:
    is_list = role in _MULTI_COLUMN_ROLES and normalize_column_name(value) not in keys
    names = value.split(",") if is_list else [value]
    return [name for name in names if name.strip()]


def _find_option_keys(keys: Collection[str]) -> list[str]:
    """Return keys such as a, b, c or option_1, option_2 in order, with "" for an isolated gap."""
    by_label = {match[1] or match[2]: match[0] for match in map(_OPTION_KEY_PATTERN.fullmatch, keys) if match}
    numbers = map(str, range(0 if "0" in by_label else 1, 100))
    for labels in (LETTERS.lower(), numbers):
        option_keys = [by_label.get(label, "") for label in labels] + ["", ""]
        # Two consecutive gaps end the sequence, so that columns named X and Y are not options.
        end = next(index for index in range(len(option_keys)) if option_keys[index : index + 2] == ["", ""])
        if end:
            return option_keys[:end]
    return []


def _find_image_columns(by_key: Mapping[str, str]) -> list[str]:
    by_number = {int(match[1]): by_key[match[0]] for match in map(_IMAGE_KEY_PATTERN.fullmatch, by_key) if match}
    if by_number and "image" in by_key:
        by_number.setdefault(1, by_key["image"])
    start = 0 if 0 in by_number else 1
    return [by_number.get(number, "") for number in range(start, max(by_number, default=0) + 1)]


@lru_cache(maxsize=4096)
def _find_misspelled_role(key: str) -> str | None:
    roles = {role: role for role in _ALIASES if _ALIASES[role]} | {"image": "images", "choices": "options"}
    matches = difflib.get_close_matches(key, [word for word in roles if word[0] == key[:1]], n=1, cutoff=0.75)
    # A longer key with the same prefix, such as image_id, is not a typo.
    return roles[matches[0]] if matches and abs(len(key) - len(matches[0])) <= 1 else None


def read_column_mapping(path: Path) -> tuple[dict[str, str], str | None]:
    """Return the values of --column and --answer-as from a TOML file."""
    entries = read_toml(path)
    if isinstance(entries.get("columns"), dict):
        entries |= entries.pop("columns")
    entries = {normalize_column_name(key): value for key, value in entries.items()}
    answer_as = entries.pop("answer_as", None)
    if answer_as not in (None, *ANSWER_AS_VALUES):
        raise SettingError(f"`answer_as` must be one of {', '.join(ANSWER_AS_VALUES)}, not {answer_as!r}", path=path)
    mapping = {}
    for role, value in entries.items():
        names = value if isinstance(value, list) and role in _MULTI_COLUMN_ROLES else [value]
        if role not in _ALIASES:
            raise SettingError(f"`{role}` is not one of {', '.join(_ALIASES)} or answer_as", path=path)
        if not all(isinstance(name, str) for name in names):
            raise SettingError(f"`{role}` must be a column name in quotes", path=path)
        mapping[role] = ",".join(names)
    return mapping, answer_as

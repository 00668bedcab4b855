"""What the xlsx parser does not expose, read from the workbook's XML: number formats and shared strings."""

import io
import re
import zipfile
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from html import escape
from xml.etree import ElementTree

from eyechart.datasets.number_formats import BUILTIN_FORMATS, GENERAL, format_number

_BLOCK_BYTES = 2**22
_MAX_FORMAT_LENGTH = 255  # Excel's limit
_MAX_STYLES_BYTES = 2**26
_MIN_CELL_BYTES = len('<c t="s"><v>0</v></c>')
_ELEMENT_END_PATTERN = re.compile(rb".*</(?:\w+:)?(?:c|si)>", re.DOTALL)
_STRING_START_PATTERN = re.compile(rb"<(?:\w+:)?si[\s/>]")
_VALUE = rb"\s*+(?:<(?:\w+:)?f\b[^<>]*+>[^<>]*+(?:</(?:\w+:)?f>\s*+)?)?<(?:\w+:)?v\b[^<>]*+>\s*+([^<>]*+)"
_STRING_CELL_PATTERN = re.compile(rb"""\st\s*+=\s*+["']s["'][^<>]{0,200}+>""" + _VALUE)
_NUMBER_CELL_PATTERN = re.compile(rb"""<(\w+:|)c((?:\s++(?!t=["'][^n])[^\s<>/]++)*+)\s*+>""" + _VALUE)
_STYLE_PATTERN = re.compile(rb"""\ss=["'](\d{1,9})""")
_TYPE_PATTERN = re.compile(rb"""\st=["']n["']""")
_SMALL_NUMBER_PATTERN = re.compile(rb"v>-?(?:0\.000|[\d.]++[eE]-)")  # the parser rounds to 9 decimals


def exceeds_shared_text_size(archive: zipfile.ZipFile, max_bytes: int) -> bool:
    """Whether the shared strings, counted once for each cell that refers to one, are larger than `max_bytes`."""
    sizes = [
        len(item)
        for name in _find_members(archive, "sharedstrings.xml")
        for block in _iter_blocks(archive, name)
        for item in _STRING_START_PATTERN.split(block)[1:]
    ]
    max_cell_count = sum(member.file_size for member in archive.infolist()) // _MIN_CELL_BYTES
    if max(sizes, default=0) * max_cell_count <= max_bytes:
        return False
    byte_count = 0
    for name in archive.namelist():
        for block in _iter_blocks(archive, name):
            indices = [int(text) for text in _STRING_CELL_PATTERN.findall(block) if text.strip().isdigit()]
            byte_count += sum(sizes[index] for index in indices if index < len(sizes))
            if byte_count > max_bytes:
                return True
    return False


def apply_number_formats(archive: zipfile.ZipFile) -> bytes | None:
    """Return a copy of the workbook in which formatted numbers are text, or None if no cell needs that."""
    codes = _read_format_codes(archive)
    sheet_names = {name for name in archive.namelist() if "worksheets/" in name.lower()}
    blocks = (block for name in sheet_names for block in _iter_blocks(archive, name))
    if not codes and not any(map(_SMALL_NUMBER_PATTERN.search, blocks)):
        return None
    settings = b"".join(map(archive.read, _find_members(archive, "workbook.xml")))
    epoch = datetime(1904, 1, 1) if re.search(rb"date1904=.(?:1|true)", settings) else datetime(1899, 12, 30)

    @lru_cache(maxsize=2**16)
    def format_value(value: bytes, code: str) -> bytes | None:
        text = format_number(value.decode(), code, epoch)
        return None if text is None else escape(text).encode()

    def replace_cell(match: re.Match[bytes]) -> bytes:
        prefix, attributes, value = match.groups()
        style = _STYLE_PATTERN.search(attributes)
        text = format_value(value, codes.get(int(style[1]) if style else 0, GENERAL))
        if text is None:
            return match[0]
        return b'<%bc%b t="str"><%bv>%b' % (prefix, _TYPE_PATTERN.sub(b"", attributes), prefix, text)

    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as copy:
        for name in dict.fromkeys(archive.namelist()):
            with copy.open(name, "w", force_zip64=True) as file:
                for block in _iter_blocks(archive, name):
                    file.write(_NUMBER_CELL_PATTERN.sub(replace_cell, block) if name in sheet_names else block)
    return content.getvalue()


def _read_format_codes(archive: zipfile.ZipFile) -> dict[int, str]:
    """Return the number format of each cell style that has one, by style index."""
    codes = {}
    for name in _find_members(archive, "styles.xml"):
        if archive.getinfo(name).file_size > _MAX_STYLES_BYTES:
            raise ValueError(f"its styles are larger than {_MAX_STYLES_BYTES // 2**20} MiB")
        root = ElementTree.fromstring(archive.read(name))
        formats = {str(format_id): code for format_id, code in BUILTIN_FORMATS.items()}
        for element in root.iterfind("{*}numFmts/{*}numFmt"):
            formats[element.get("numFmtId", "")] = element.get("formatCode", "")[:_MAX_FORMAT_LENGTH]
        for index, element in enumerate(root.iterfind("{*}cellXfs/{*}xf")):
            code = formats.get(element.get("numFmtId", "0"), "")
            if code.lower() not in ("", "@", GENERAL.lower()):
                codes[index] = code
    return codes


def _find_members(archive: zipfile.ZipFile, file_name: str) -> list[str]:
    return [name for name in archive.namelist() if re.split(r"[/\\]", name.lower())[-1] == file_name][:1]


def _iter_blocks(archive: zipfile.ZipFile, name: str) -> Iterator[bytes]:
    """Yield the content of a member in blocks that split no cell and no shared string."""
    pending: list[bytes] = []
    with archive.open(name) as file:
        while block := file.read(_BLOCK_BYTES):
            if match := _ELEMENT_END_PATTERN.match(block):
                yield b"".join([*pending, match[0]])
                pending = [block[match.end() :]]
            else:
                pending.append(block)
    yield b"".join(pending)

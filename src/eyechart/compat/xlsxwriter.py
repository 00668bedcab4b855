"""The override of XlsxWriter's private escaping of cell text."""

import re

from xlsxwriter.worksheet import Worksheet

_ESCAPE_PATTERN = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")


class LosslessWorksheet(Worksheet):  # type: ignore[misc]
    """Escapes in one pass, since XlsxWriter's two corrupt `_x000D_x000D_`. Requires the `constant_memory` option."""

    @staticmethod
    def _escape_control_characters(data: object) -> str:
        return _ESCAPE_PATTERN.sub(lambda match: f"_x{ord(match[0]):04X}_", str(data))

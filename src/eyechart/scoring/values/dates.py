"""Parse the dates and clock times whose notation is unambiguous. "3/5/98" is not one of them."""

import re

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {
    spelling: number for number, name in enumerate(_MONTH_NAMES.split(), start=1) for spelling in (name, name[:3])
} | {"sept": 9}
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)})\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_YEAR = r"(?:,? (?P<year>\d{4}))?"
_DATE_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        f"{_MONTH} {_DAY}{_YEAR}",
        f"(?:the )?{_DAY} (?:of )?{_MONTH}{_YEAR}",
        r"(?P<year>\d{4})-(?P<month>0\d|1[0-2])-(?P<day>\d\d)",
        r"(?P<year>\d{4})年(?P<month>\d\d?)月(?P<day>\d\d?)日",
    )
]
_TIME = re.compile(r"(?P<hour>\d\d?)(?=\D)(?::(?P<minute>[0-5]\d))?(?: ?(?P<period>[ap])\.?m\.?| o'clock)?")


def parse_date_or_time(text: str) -> tuple[int | None, ...] | None:
    """Return (year or None, month, day), or (hour of 24, minute), or None if `text` is neither."""
    text = text.lower()
    for pattern in _DATE_PATTERNS:
        if date := pattern.fullmatch(text):
            year = int(date["year"]) if date["year"] else None
            return year, _MONTHS.get(date["month"]) or int(date["month"]), int(date["day"])
    time = _TIME.fullmatch(text)
    if not time:
        return None
    hour = int(time["hour"])
    if time["period"]:
        if not 1 <= hour <= 12:
            return None
        hour = hour % 12 + (12 if time["period"] == "p" else 0)
    return hour, int(time["minute"] or 0)

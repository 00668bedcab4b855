"""The thumbnails in a run's previous report, which stand in for images that have since moved or changed."""

import json
import re
from contextlib import suppress
from pathlib import Path

_DATA_PATTERN = re.compile(rb'<script type="application/json" id="data">([^<]*)</script>')
_URL_PATTERN = re.compile(r"data:image/jpeg;base64,[A-Za-z0-9+/=]+")

FigureKey = tuple[str, int, str]  # the question's id, the index among its images and neighbors, and the file name


def read_previous_thumbnails(path: Path) -> dict[FigureKey, str]:
    """Return the data URLs in the report on one run at `path`; none if it is missing or malformed."""
    urls = {}
    with suppress(OSError, ValueError, LookupError, TypeError):
        (text,) = _DATA_PATTERN.findall(path.read_bytes())
        data = json.loads(text)
        keys = ("images", "figures", "image", "neighbors")
        if "pictures" in data:  # the keys of earlier releases
            keys = ("pictures", "pictures", "picture", "neighbours")
        images_key, figures_key, image_key, neighbors_key = keys
        for card in data["cards"] if len(data["runs"]) == 1 else ():
            for index, figure in enumerate([*card[figures_key], *card["answers"][0][neighbors_key]]):
                name, url, _ = data[images_key][figure[image_key]]
                if url and _URL_PATTERN.fullmatch(url):
                    urls[card["id"], index, name] = url
    return urls

"""Grouping of adjacent requests by their first image."""

from eyechart.models.base import RequestSource
from eyechart.types import Request

# Adjacent requests with the same first image, each with its id.
ImageGroup = list[tuple[int, Request]]


class ImageGroupReader:
    def __init__(self, source: RequestSource, max_group_size: int) -> None:
        self._source = source
        self._max_group_size = max_group_size
        self._next_item: tuple[int, Request] | None = None  # taken to find the end of the previous group

    def take_group(self) -> ImageGroup:
        """Return the next group, which is empty if no request is ready. A request without images forms a group."""
        first_item = self._next_item or self._source.take_request()
        self._next_item = None
        if first_item is None:
            return []
        group = [first_item]
        digest = get_image_digest(first_item[1])
        while digest is not None and len(group) < self._max_group_size:
            item = self._source.take_request()
            if item is None or get_image_digest(item[1]) != digest:
                self._next_item = item
                break
            group.append(item)
        return group


def get_image_digest(request: Request) -> str | None:
    """Return the digest of the request's first image, or None if it has none."""
    images = request.images
    return images[0].digest if images else None

"""From a Question to the Request that a model receives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from eyechart.media.images import add_corruptions, get_tile_label, limit_pixels, make_collage
from eyechart.types import (
    IMAGE_PLACEHOLDER,
    LETTERS,
    Corruption,
    ImageRef,
    Message,
    Question,
    Request,
    SamplingParams,
    fill_options,
)


@dataclass(frozen=True, kw_only=True)
class RequestFactory:
    digests: Mapping[str, str]  # of the images and masks, by path
    sampling_params: SamplingParams
    system: str | None = None  # replaces the benchmark's system prompt
    uses_collage: bool = False
    uses_likelihood: bool = False
    corruptions: Mapping[str, Sequence[Corruption]] = field(default_factory=dict)  # by variant
    masks: Mapping[str, str] = field(default_factory=dict)  # by image path
    seed: int = 0
    pixel_digests: Mapping[str, str] = field(default_factory=dict)  # by path; they replace `digests` in the key
    max_pixels: int | None = None

    def make_request(self, question: Question, history: Sequence[tuple[Question, str]] = ()) -> Request:
        """`history` has the earlier steps of the question's chain, each with the answer to show."""
        system = question.system if self.system is None else self.system
        messages = [Message("system", (system,))] if system else []
        for step, answer in history:
            messages += [Message("user", (step.text,)), Message("assistant", (answer,))]
        text = (question.lead if history else "") + fill_options(question.prompt, question.options)
        images = [ImageRef(path, self.pixel_digests.get(path) or self.digests[path]) for path in question.images]
        if corruptions := self.corruptions.get(question.variant):
            images = [add_corruptions(image, corruptions, self.seed, self._get_mask(image)) for image in images]
        if self.uses_collage and len(images) > 1:
            text = _replace_images_with_labels(text)
            images = [make_collage(images)]
        if self.max_pixels:
            images = [limit_pixels(image, self.max_pixels) for image in images]
        messages.append(Message("user", _interleave_images(text, images)))
        choices = _list_choices(question) if self.uses_likelihood else ()
        return Request(tuple(messages), SamplingParams(choices=choices) if choices else self.sampling_params)

    def _get_mask(self, image: ImageRef) -> ImageRef | None:
        path = self.masks.get(image.path)
        return None if path is None else ImageRef(path, self.digests[path])


def _list_choices(question: Question) -> tuple[str, ...]:
    """Return the replies that the prompt allows."""
    if question.kind == "multiselect":  # a set of options has no single likelihood, so its reply is generated
        return ()
    if question.kind == "yesno":
        return ("yes", "no")
    return question.options if question.option_style == "named" else tuple(LETTERS[: len(question.options)])


def _interleave_images(text: str, images: Sequence[ImageRef]) -> tuple[str | ImageRef, ...]:
    if IMAGE_PLACEHOLDER not in text:
        return (*images, text)
    prefix, *suffixes = text.split(IMAGE_PLACEHOLDER)
    parts = [prefix, *(part for pair in zip(images, suffixes, strict=True) for part in pair)]
    return tuple(part for part in parts if part != "")


def _replace_images_with_labels(text: str) -> str:
    """Replace each image placeholder by the label of its tile in the collage."""
    prefix, *suffixes = text.split(IMAGE_PLACEHOLDER)
    return prefix + "".join(f"[image {get_tile_label(index)}]{suffix}" for index, suffix in enumerate(suffixes))

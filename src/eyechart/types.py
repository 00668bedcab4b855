"""The data model: Question, Request, Reply, Answer and Score. Field names are stored, so they never change."""

import hashlib
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from msgspec import Struct

LETTERS = string.ascii_uppercase

# Unicode noncharacters are reserved for internal use, so they cannot occur in valid text.
OPTION_PLACEHOLDER = "\ufdd0"
IMAGE_PLACEHOLDER = "\ufdd1"

TAXONOMIC_RANKS = ("kingdom", "phylum", "class", "order", "family", "genus", "species")  # values of the `level` tag

# A multiselect question needs its exact set of options. A label is a classifier's output, compared exactly.
QuestionKind = Literal["choice", "multiselect", "yesno", "short", "label"]
Status = Literal["correct", "wrong", "unreadable", "error", "ungraded"]
OptionStyle = Literal["lettered", "named", "images"]


class Question(Struct, kw_only=True, gc=False):
    """One question, as a reader yields it. A dataset holds its questions in a data frame with these columns."""

    id: str
    images: tuple[str, ...] = ()  # absolute paths
    # The n-th OPTION_PLACEHOLDER stands for the n-th option, and the n-th IMAGE_PLACEHOLDER for the n-th image.
    # Without image placeholders, the images come first. Without option placeholders, the options cannot be rotated.
    prompt: str
    kind: QuestionKind
    gold: str | None  # a letter, sorted letters such as "AC", "yes", "no" or text; None in a test split
    accepted: tuple[str, ...] = ()  # further references of a short answer, with their repeats
    options: tuple[str, ...] = ()
    # "named": the prompt shows no letters. "images": the options are the last images, and their texts are empty.
    option_style: OptionStyle = "lettered"
    system: str | None = None
    tags: dict[str, str] = {}
    cluster: str = ""  # the unit of sampling and of intervals; by default the chain's or question's first image
    vocabulary: str = ""  # questions with the same vocabulary share one list of known names
    chain: str | None = None
    step: int = 0  # index in the chain
    lead: str = ""  # prepended to the prompt when earlier steps of the chain are shown
    variant: str = ""  # the name of the variation; empty for the original question
    rotation: int = 0
    base: str | None = None  # id of the question that this one varies or rotates
    file: str = ""  # the name of its file, in a run that reports a score for each file
    format: str = ""  # the name of its benchmark
    extra: dict[str, Any] = {}  # metadata for the benchmark's scorer, metrics and result files

    @property
    def text(self) -> str:
        """The prompt with its options filled in, without the images."""
        return fill_options(self.prompt, self.options).replace(IMAGE_PLACEHOLDER, "")


def fill_options(prompt: str, options: Sequence[str]) -> str:
    if OPTION_PLACEHOLDER not in prompt:
        return prompt
    prefix, *suffixes = prompt.split(OPTION_PLACEHOLDER)
    return prefix + "".join([option + suffix for option, suffix in zip(options, suffixes, strict=True)])


def format_option_placeholders(count: int, keys: Sequence[str] = LETTERS) -> str:
    """Return `count` prompt lines of the form `A. <placeholder>`."""
    return "\n".join(f"{key}. {OPTION_PLACEHOLDER}" for key in keys[:count])


@dataclass(frozen=True)
class InputFile:
    """A question file or split file, as run.json records it."""

    name: str  # relative to the common directory of the input files, so that it is unchanged by a move
    path: str
    format: str  # the name of the benchmark that read it
    sha256: str
    questions: int


class Corruption(Struct, frozen=True, gc=False):
    """A transformation of an image. `eyechart.media.corruptions` defines the kinds and their units."""

    kind: str
    strength: float
    seed: int = 0  # of a random corruption
    mask: str | None = None  # the path of the object's mask


class ImageRef(Struct, frozen=True, gc=False):
    """A reference to an image, which `eyechart.load_image` decodes."""

    path: str
    digest: str  # equal digests mean equal pixels
    tiles: tuple[ImageRef, ...] = ()  # if any, the image is their lettered grid
    edits: tuple[Corruption, ...] = ()  # applied in order


class Message(Struct, frozen=True, gc=False):
    role: Literal["system", "user", "assistant"]
    parts: tuple[str | ImageRef, ...]


class SamplingParams(Struct, frozen=True, omit_defaults=True, gc=False):
    max_tokens: int | None = None  # None leaves the limit to the model
    temperature: float = 0.0
    seed: int = 0
    sample: int = 0
    choices: tuple[str, ...] = ()  # if any, compute the likelihoods of these replies instead of generating
    schema: str | None = None  # a JSON schema, as text, that the reply must follow
    top_p: float = 1.0  # sample from the most probable tokens whose probabilities reach this sum
    top_k: int = 0  # sample from this many most probable tokens; 0 is no limit
    min_p: float = 0.0  # exclude tokens below this fraction of the highest probability
    presence_penalty: float = 0.0  # subtracted from the logit of each token that the reply already contains
    repetition_penalty: float = 1.0  # scales the logit of each token in the prompt or the reply toward lower values
    stop: tuple[str, ...] = ()  # the reply ends before the first occurrence of any of these strings

    def __post_init__(self) -> None:
        # `omit_defaults` compares by identity, so an equal float, such as an unpickled one, would change the key.
        for name, neutral_value in NEUTRAL_SAMPLING.items():
            if getattr(self, name) == neutral_value:
                msgspec.structs.force_setattr(self, name, neutral_value)

    def get_sampling_parameters(self) -> dict[str, Any]:
        """Return the fields of NEUTRAL_SAMPLING that have another value."""
        return {name: getattr(self, name) for name, value in NEUTRAL_SAMPLING.items() if getattr(self, name) != value}


# The default objects of the sampling fields of SamplingParams. These values change neither a reply nor a request's key.
NEUTRAL_SAMPLING: dict[str, Any] = {
    field.name: field.default
    for field in msgspec.structs.fields(SamplingParams)
    if field.name in ("top_p", "top_k", "min_p", "presence_penalty", "repetition_penalty", "stop")
}


class Request(Struct, frozen=True, gc=False):
    turns: tuple[Message, ...]
    decoding: SamplingParams = SamplingParams()

    @property
    def images(self) -> list[ImageRef]:
        return [part for turn in self.turns for part in turn.parts if not isinstance(part, str)]

    @property
    def text(self) -> str:
        """The text of the last message."""
        return "".join([part for part in self.turns[-1].parts if isinstance(part, str)])

    def compute_key(self) -> bytes:
        """Hash everything that can change the reply. A change to this hash invalidates every stored reply."""
        turns = [
            (turn.role, [part if isinstance(part, str) else [part.digest] for part in turn.parts])
            for turn in self.turns
        ]
        return hashlib.sha256(msgspec.msgpack.encode((turns, self.decoding))).digest()[:16]


class Reply(Struct, frozen=True, omit_defaults=True, gc=False):
    text: str = ""
    finish_reason: str = "stop"  # "length" if the token limit truncated the reply
    reasoning: str | None = None  # if the backend separates it from the text
    probabilities: tuple[float, ...] | None = None  # one for each of the request's choices, summing to 1
    input_tokens: int = 0
    output_tokens: int = 0
    served_by: str | None = None  # the model version that the server reported
    choice_mass: float | None = None  # the total probability of the choices, before they were normalized
    cached_tokens: int = 0  # the part of `input_tokens` that the provider read from its prompt cache
    caveats: tuple[str, ...] = ()  # how the backend departed from the request; shown whenever the reply is used
    error: str | None = None  # why there is no reply; such a Reply is never stored


class ExecutionStatistics(Struct, kw_only=True):
    """The work that a local model did in one command. Replies from the reply store are not counted."""

    modes: dict[str, int] = {}  # request count by execution mode: "packed", "batched" or "plain"
    optimizations: list[str] = []  # those that were used, such as "flash_attention"
    disabled: dict[str, str] = {}  # the reason for each mode or optimization that was turned off
    prompt_tokens: int = 0
    reused_prompt_tokens: int = 0  # the part of `prompt_tokens` that was read from the prefix cache
    output_tokens: int = 0
    seconds: float = 0.0  # spent generating, without `startup_seconds`
    startup_seconds: float = 0.0  # loading, the self-check and compilation


class Answer(Question, kw_only=True):
    """A row of answers.jsonl: the question with its prompt filled in, the reply and its score."""

    image_digests: tuple[str, ...] = ()  # of the files, before any corruption
    history: tuple[str, ...] = ()  # the model's earlier answers in the chain, as they were shown to it
    reply: str | None = None
    finish_reason: str | None = None
    reasoning: str | None = None
    probabilities: tuple[float, ...] | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None
    prediction: str | None = None
    status: Status = "error"  # "correct" means a score of 1
    score: float | None = None  # from 0 to 1; None if the status is "error" or "ungraded"
    explanation: str | None = None
    span: tuple[int, int] | None = None
    rule: str | None = None
    choice_mass: float | None = None
    cached_tokens: int = 0


class Score(Struct, gc=False):
    """A scorer's result for one answer."""

    value: float | None  # from 0 to 1; None if the answer cannot be graded, as in a test split
    prediction: str | None = None  # the answer that was extracted from the reply
    explanation: str | None = None
    error: str | None = None  # why scoring failed; the answer then counts in no metric
    is_unreadable: bool = False  # the reply contains no answer
    span: tuple[int, int] | None = None  # `reply[start:end]` is the text from which the prediction was extracted
    rule: str | None = None  # the name of the extraction rule that applied

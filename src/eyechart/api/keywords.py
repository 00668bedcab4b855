"""The keywords of the functions, for type checkers. Generated from `eyechart.config` by `make keywords`."""

# fmt: off
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypedDict

Strings = str | Path | Iterable[str | Path] | Mapping[str, str | Path]

class BenchmarkKeywords(TypedDict, total=False):
    benchmark: Any
class ScoringKeywords(BenchmarkKeywords, total=False):
    scorer: Any
class ImageKeywords(TypedDict, total=False):
    images: Strings | None
    encoding: str | Path | None
class DatasetKeywords(ImageKeywords, total=False):
    column: Mapping[str, str] | None
    columns: str | Path | None
    answer_as: Literal["letter", "index", "index1", "text", "yesno"] | None
class SeedKeywords(TypedDict, total=False):
    seed: int | None
class ReportKeywords(TypedDict, total=False):
    thumbnails: bool | None
class EvaluationKeywords(ReportKeywords, SeedKeywords, ImageKeywords, total=False):
    limit: int | None
    corrupt: Strings | None
    masks: str | Path | None
class TokenLimitKeywords(TypedDict, total=False):
    max_tokens: int | None
class _RedactedKeywords(TypedDict, total=False): ...
class TemplateKeywords(_RedactedKeywords, total=False):
    template: Mapping[str, Any] | None
class ApiModelKeywords(TemplateKeywords, total=False):
    base_url: str | Path | None
    parallel: int | None
    api_fields: Mapping[str, Any] | None
class DeviceKeywords(_RedactedKeywords, total=False):
    device: str | Path | None
    dtype: Literal["float32", "bfloat16", "float16"] | None
class LocalModelKeywords(DeviceKeywords, total=False):
    processor: Mapping[str, Any] | None
    revision: str | Path | None
    adapter: str | Path | None
    batch_size: int | None
    trust_remote_code: bool | None
class ModelKeywords(LocalModelKeywords, ApiModelKeywords, total=False): ...
class WorkerKeywords(TypedDict, total=False):
    workers: int | None
    ray: str | Path | None
    gpus_per_worker: float | None
class ClientKeywords(WorkerKeywords, ModelKeywords, TokenLimitKeywords, total=False):
    price_in: float | None
    price_out: float | None
    price_cached: float | None
    currency: str | Path | None
class CostLimitKeywords(TypedDict, total=False):
    max_cost: float | None
class RunKeywords(CostLimitKeywords, ClientKeywords, EvaluationKeywords, DatasetKeywords, ScoringKeywords, total=False):
    fresh: bool | None
    lang: Strings | None
    questions: Strings | None
    margin: float | None
    allow_images: Strings | None
    circular: bool | None
    blind: bool | None
    hint: bool | None
    hint_text: str | Path | None
    context_mode: bool | None
    wording: str | Path | None
    system: str | Path | None
    collage: bool | None
    max_pixels: int | None
    method: Literal["generate", "likelihood"] | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    presence_penalty: float | None
    repetition_penalty: float | None
    stop: Strings | None
class ReportCommandKeywords(ReportKeywords, BenchmarkKeywords, total=False): ...
class RetrievalKeywords(WorkerKeywords, LocalModelKeywords, EvaluationKeywords, total=False):
    shots: int | None
    features: str | Path | None
    protocol: Literal["standard", "paper"] | None
    views: int | None
    iterations: int | None
class EncoderKeywords(RetrievalKeywords, total=False):
    l2: float | None
    zero_shot: bool | None
    prompt: Strings | None
    pgd: float | Iterable[float] | None
    pgd_steps: int | None
class AuditKeywords(DatasetKeywords, total=False):
    skip_photos: bool | None
class BuildKeywords(DeviceKeywords, ApiModelKeywords, TokenLimitKeywords, SeedKeywords, ImageKeywords, total=False):
    recipe: str | Path | None
    taxonomy: str | Path | None
    attributes: str | Path | None
    lang: Strings | None
    per_entity: int | None
    format: str | Path | None
    photos: Literal["copy", "link", "keep"] | None
    overwrite: bool | None
    hard: Any
    translate: Any
class SearchKeywords(SeedKeywords, total=False):
    levels: Iterable[Any] | None
    depth: int | None
    focus: str | Path | None
    prompts: Mapping[str, str] | None
    top_k: int | None
    budget: int | None
    siblings: int | None
    judge_together: int | None
    nodes_at_once: int | None
    exploration: float | None
    review_share: float | None
    temperature: float | None
    judge_temperature: float | None
    acceptance: float | None
    floor: float | None
    high: float | None
    medium: float | None
    multipliers: Iterable[float] | None
    max_similarity: float | None
    question_similarity: float | None
    answer_similarity: float | None
    max_children: int | None
    max_nodes: int | None
    prune_below: float | None
    patience: int | None
    answers: Literal["mixed", "free", "choice"] | None
    drop_blind: bool | None
    test_share: float | None
class SynthesisKeywords(CostLimitKeywords, ClientKeywords, ReportKeywords, SearchKeywords, total=False):
    exclude: Strings | None
    exclude_images: Strings | None
    allow_images: Strings | None
    judge: Any
    judge_settings: Mapping[str, Any] | None

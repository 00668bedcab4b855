"""Opens the generator and judge models in one `ModelSession`, so that they share cancellation and `max_cost`."""

from dataclasses import dataclass, replace

from eyechart.config.model import ClientSettings
from eyechart.config.synthesis import SynthesisSettings
from eyechart.errors import SettingError, format_list
from eyechart.models.cached_client import CachedClient
from eyechart.models.registry import AnyModel, get_provider
from eyechart.models.session import ModelSession
from eyechart.runner.image_confinement import is_remote_model
from eyechart.synthesis.structured_requests import ModelRole


@dataclass(frozen=True)
class ModelHandle:
    client: CachedClient
    max_tokens: int | None
    is_local: bool


ModelRoles = dict[ModelRole, ModelHandle]


def open_model_roles(session: ModelSession, generator: AnyModel, settings: SynthesisSettings) -> ModelRoles:
    """Open both models. A judge that differs at most in `max_tokens` shares the generator's weights and workers."""
    judge = generator if settings.judge is None else settings.judge
    generator_settings = ClientSettings.from_settings(settings)
    judge_settings = _resolve_judge_settings(generator, judge, settings)
    if settings.max_cost is not None:
        # A local model may have no prices if the other model has them.
        for model, price, other_price, flags in (
            (generator, settings.price_in, judge_settings.price_in, "--price-in and --price-out"),
            (judge, judge_settings.price_in, settings.price_in, "--judge-setting price_in=PRICE and price_out=PRICE"),
        ):
            if price is None and (get_provider(model) or other_price is None):
                raise SettingError(f"--max-cost requires {flags}, each per million tokens")

    is_shared = judge == generator and replace(judge_settings, max_tokens=settings.max_tokens) == generator_settings
    worker_configs = (generator_settings.get_worker_config(), judge_settings.get_worker_config())
    has_explicit_resources = all(config and config.workers and config.gpus_per_worker for config in worker_configs)
    if not is_shared and all(worker_configs) and not has_explicit_resources:
        raise SettingError("to distribute both the generator and the judge, set workers and gpus_per_worker for each")
    generator_client = session.open_client(generator, generator_settings)
    judge_client = generator_client if is_shared else session.open_client(judge, judge_settings)
    return {
        "generator": ModelHandle(generator_client, settings.max_tokens, is_local=not get_provider(generator)),
        "judge": ModelHandle(judge_client, judge_settings.max_tokens, is_local=not get_provider(judge)),
    }


def has_remote_model(generator: AnyModel, settings: SynthesisSettings) -> bool:
    """Whether the generator or the judge is an API model that is not on loopback."""
    judge = generator if settings.judge is None else settings.judge
    judge_settings = _resolve_judge_settings(generator, judge, settings)
    return is_remote_model(generator, settings.base_url) or is_remote_model(judge, judge_settings.base_url)


def _resolve_judge_settings(generator: AnyModel, judge: AnyModel, settings: SynthesisSettings) -> ClientSettings:
    overrides = {name.replace("-", "_"): value for name, value in settings.judge_settings.items()}
    valid_names = list(ClientSettings.get_specs())
    for name in overrides:
        if name not in valid_names:
            raise SettingError(f"a judge setting must be one of {format_list(valid_names, 20)}, not `{name}`")
    inherited_names = []
    if judge == generator:
        inherited_names = valid_names
    elif get_provider(judge) and get_provider(judge) == get_provider(generator):
        inherited_names = ["base_url", "parallel"]  # or the judge would use the provider's default server
    return ClientSettings.from_keywords({name: getattr(settings, name) for name in inherited_names} | overrides)

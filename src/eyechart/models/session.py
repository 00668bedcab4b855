"""The models of one command, which share a reply store, a cost limit, cancellation and a progress bar."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from typing import Self

from eyechart.cancellation import CancellationToken
from eyechart.config.model import ClientSettings, ModelSettings
from eyechart.models.cached_client import CachedClient
from eyechart.models.cost import CostLimit, Prices
from eyechart.models.registry import AnyModel, open_model
from eyechart.progress import ProgressCallback, ignore_progress, show_progress
from eyechart.storage.reply_store import ReplyStore

logger = logging.getLogger(__name__)


class ModelSession:
    """A context manager that closes the backends and the store on exit."""

    def __init__(self, max_cost: float | None = None) -> None:
        self._stack = ExitStack()
        self.store = self._stack.enter_context(ReplyStore())
        self.cancellation = CancellationToken()
        self.clients: list[CachedClient] = []
        self._cost_limit = CostLimit(self.cancellation, max_cost)
        self._currency: str | None = None
        self._log_caveat = cache(logger.warning)
        self._on_progress: ProgressCallback = ignore_progress

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def open_client(self, model: AnyModel, settings: ClientSettings) -> CachedClient:
        """Open a backend, without loading its weights, and return a client that stores its replies."""
        model_settings = ModelSettings.from_settings(settings)
        name, backend = open_model(model, model_settings, self.store, settings.get_worker_config())
        self._stack.enter_context(closing(backend))
        prices = Prices.from_settings(vars(settings))
        if prices:
            self._currency = self._currency or prices.currency
        client = CachedClient(
            backend,
            self.store,
            name=name,
            prices=prices,
            cost_limit=self._cost_limit,
            on_progress=self.report_progress,
            on_caveat=self._log_caveat,
        )
        self.clients.append(client)
        return client

    @contextmanager
    def show_progress(self, total: int, unit: str = "questions") -> Iterator[None]:
        """Show one progress bar for the replies of all clients in the block."""
        with show_progress(total, unit) as self._on_progress:
            try:
                yield
            finally:
                self._on_progress = ignore_progress

    def report_progress(self, computed_count: int, cached_count: int) -> None:
        self._on_progress(computed_count, cached_count)

    def raise_if_failed(self) -> None:
        """Raise a client's ModelError if no reply arrived. After the first reply, the result is just incomplete."""
        if not any(client.received_count for client in self.clients):
            for client in self.clients:
                if client.error:
                    raise client.error

    def log_cost(self) -> None:
        if self._cost_limit.total_cost:
            reply_count = sum(client.received_count for client in self.clients)
            cost = f"{self._cost_limit.total_cost:.4f} {self._currency}"
            logger.warning("Spent %s on %s new replies.", cost, f"{reply_count:,}")

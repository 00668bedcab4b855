"""Searches many trees at once. Each advances as soon as its own replies arrive."""

from collections import deque
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from eyechart.models.cached_client import CachedClient
from eyechart.models.request_stream import Completion, RequestStream
from eyechart.models.session import ModelSession
from eyechart.synthesis.config import SearchConfig
from eyechart.synthesis.input_images import InputImage
from eyechart.synthesis.model_roles import ModelRoles
from eyechart.synthesis.multiple_choice import finalize_chains
from eyechart.synthesis.output_directory import SynthesisDirectory
from eyechart.synthesis.search import search_tree
from eyechart.synthesis.structured_requests import ModelRole, ReplyParseError, Rounds, SearchContext
from eyechart.synthesis.tree import Tree
from eyechart.types import Reply

# An image must stay in its backend's cache throughout its search, to be encoded once.
_WINDOW_DIVISOR = 8
_MAX_ACTIVE_BYTES = 160 * 2**20


@dataclass(eq=False)
class _ActiveSearch:
    tree: Tree
    rounds: Rounds[None]
    file_size: int = 0
    role: ModelRole = "generator"
    request_count: int = 0  # of the current round
    replies: dict[int, Reply] = field(default_factory=dict)  # of the current round, by request index
    reported_call_count: int = 0  # calls that the progress bar has counted


type _Tag = tuple[_ActiveSearch, int]
type _Streams = dict[CachedClient, RequestStream[_Tag]]


class SearchScheduler:
    def __init__(
        self, directory: SynthesisDirectory, config: SearchConfig, session: ModelSession, roles: ModelRoles
    ) -> None:
        self._directory = directory
        self._config = config
        self._session = session
        self._roles = roles
        self._streams: _Streams = {client: client.create_stream() for client in session.clients}
        self._max_active_count = max(min(client.backend.window for client in session.clients) // _WINDOW_DIVISOR, 1)
        self._waiting_images: deque[InputImage] = deque()
        self._active_searches: set[_ActiveSearch] = set()
        self._active_bytes = 0
        self.errors: dict[str, str] = {}  # by image path
        self.paths_without_chain: list[str] = []

    @property
    def unfinished_count(self) -> int:
        return len(self._waiting_images) + len(self._active_searches)

    def run_searches(self, images: Sequence[InputImage]) -> None:
        self._waiting_images.extend(images)
        for stream in self._streams.values():
            stream.set_expected_count(len(images) * self._config.budget // len(self._streams))
        with ExitStack() as stack:
            pollers = [stack.enter_context(closing(self._poll_client(client))) for client in self._streams]
            is_busy = True
            # After cancellation, the replies in flight are still collected, since they are paid for.
            while is_busy or (self.unfinished_count and not self._session.cancellation.reason):
                self._start_searches()
                is_busy = False
                for poller in pollers:
                    completions = next(poller)
                    if completions is not None:
                        is_busy = True
                        self._handle_completions(completions)
        for search in self._active_searches:
            self._directory.write_tree(search.tree)

    def _poll_client(self, client: CachedClient) -> Generator[list[Completion[_Tag]] | None]:
        """Yield the client's batches, and None whenever it is idle."""
        while True:
            yield from client.generate_completions(self._streams[client])
            yield None

    def _start_searches(self) -> None:
        while self._waiting_images and not self._session.cancellation.reason:
            if len(self._active_searches) >= self._max_active_count or self._active_bytes >= _MAX_ACTIVE_BYTES:
                return
            image = self._waiting_images.popleft()
            tree = self._directory.read_tree(image)
            search = _ActiveSearch(tree, self._generate_rounds(tree, image))
            with suppress(OSError):  # the model's call fails on it too, and reports the cause
                search.file_size = Path(image.path).stat().st_size
            self._active_searches.add(search)
            self._active_bytes += search.file_size
            self._advance_search(search, None)

    def _generate_rounds(self, tree: Tree, image: InputImage) -> Rounds[None]:
        local_roles = frozenset(role for role, handle in self._roles.items() if handle.is_local)
        max_tokens = {role: handle.max_tokens for role, handle in self._roles.items()}
        context = SearchContext(tree, self._config, local_roles, max_tokens)
        yield from search_tree(context)
        yield from finalize_chains(context, with_options=self._config.requires_options(image.split))

    def _handle_completions(self, completions: list[Completion[_Tag]]) -> None:
        for (search, index), _, reply in completions:
            if reply is None:  # cancelled, so the search stays unfinished
                continue
            search.replies[index] = reply
            if len(search.replies) == search.request_count:
                self._finish_round(search)

    def _finish_round(self, search: _ActiveSearch) -> None:
        replies = [search.replies[index] for index in range(search.request_count)]
        error = next((reply.error for reply in replies if reply.error is not None), None)
        if error is None:
            search.reported_call_count += len(replies)
            self._advance_search(search, replies)
        elif not self._session.cancellation.reason:
            self._finish_search(search, f"the {search.role} returned no reply: {error}")

    def _advance_search(self, search: _ActiveSearch, replies: list[Reply] | None) -> None:
        """Send the round's replies to the search, or start it, and submit its next round."""
        rounds = search.rounds
        try:
            role, requests = next(rounds) if replies is None else rounds.send(replies)
            while not requests:
                role, requests = rounds.send([])
        except StopIteration:
            self._finish_search(search, None)
            return
        except ReplyParseError as error:
            self._finish_search(search, str(error))
            return
        search.role = role
        search.request_count = len(requests)
        search.replies = {}
        if not self._session.cancellation.reason:
            stream = self._streams[self._roles[role].client]
            for index, request in enumerate(requests):
                stream.submit((search, index), request)

    def _finish_search(self, search: _ActiveSearch, error: str | None) -> None:
        tree = search.tree
        if error:
            self.errors[tree.image_path] = error
        elif not tree.chain_end_ids:
            self.paths_without_chain.append(tree.image_path)
        self._directory.write_tree(tree)
        self._active_searches.remove(search)
        self._active_bytes -= search.file_size
        self._session.report_progress(0, max(self._config.budget - search.reported_call_count, 0))

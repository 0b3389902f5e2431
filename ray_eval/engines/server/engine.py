"""Sends requests side by side, and keeps their answers only if the server's model has stayed."""

from collections.abc import Callable, Sequence
from multiprocessing.pool import ThreadPool
from typing import TYPE_CHECKING, NoReturn, TypeVar

import numpy as np

from ray_eval.engines.base import EngineSpec, Scores, Window
from ray_eval.engines.served import CHANGED, Refused, Server, ServerError
from ray_eval.engines.server import probes
from ray_eval.engines.server.connection import Connection
from ray_eval.engines.server.contact import api_of

if TYPE_CHECKING:
    from ray_eval.engines.head import Reducer

T = TypeVar("T")
U = TypeVar("U")


class Client:
    def __init__(self, server: Server) -> None:
        self._connection = Connection(server.address)
        self._connection.has_answered = True
        self.api = api_of(server, self._connection)

    def close(self) -> None:
        self._connection.close()

    def map(self, ask: Callable[[T], U], items: Sequence[T], longest: int) -> list[U]:
        """Probes the server after any break and at the end. `longest` counts a request's tokens."""
        answers: dict[int, U] = {}

        def answer(number: int, breaks: int) -> None:
            if self._connection.breaks == breaks:  # After a break, the probes go first and alone.
                answers[number] = ask(items[number])

        while len(answers) < len(items):
            left = [(n, self._connection.breaks) for n in range(len(items)) if n not in answers]
            try:
                # Its threads are daemons, so Ctrl-C does not wait for the server.
                with ThreadPool(self.api.concurrency(longest)) as pool:
                    list(pool.imap_unordered(lambda pair: answer(*pair), left))
            except Refused:
                self._check_model()  # Another model may have another name, or a lower limit.
                raise
            self._check_model()
        return [answers[number] for number in range(len(items))]

    def _check_model(self) -> None:
        try:
            has_changed = probes.has_changed(self.api, self.api.server.snapshot)
        except Refused as error:
            raise ServerError(f"{CHANGED}, or it is down: {error}") from None
        if has_changed:
            raise ServerError(CHANGED)


class ServerEngine:
    can_swap = False
    hardware = "a server"

    def __init__(self, spec: EngineSpec) -> None:
        assert spec.server
        self._client = Client(spec.server)
        self.method = f"prompt log-probs from {spec.server.snapshot.description}"

    def score(self, windows: Sequence[Window]) -> list[Scores]:
        longest = max(len(window.ids) for window in windows) + 1
        return self._client.map(self._score, windows, longest)

    score_with_tops = score

    def reduce_logits(self, windows: Sequence[Window], reducer: "Reducer") -> NoReturn:
        raise NotImplementedError

    def swap(self, spec: EngineSpec) -> None:
        raise NotImplementedError

    def close(self) -> None:
        self._client.close()

    def _score(self, window: Window) -> Scores:
        places = np.flatnonzero(window.targets)
        entries = self._client.api.score(window.ids[: places[-1] + 1].tolist(), places.tolist())
        return {
            "logprob": np.array([entry.logprob for entry in entries]),
            "top": np.array([entry.top for entry in entries]),
            "top_logprob": np.array([entry.top_logprob for entry in entries]),
        }

"""Tells how a job is going, on standard error: a bar in a terminal, and plain lines elsewhere."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ray_eval.core.errors import printable

_LINE_SECONDS = 15
_RATE_SECONDS = 120


@dataclass
class Work:
    """What a run has done, and what that took."""

    tokens: int = 0
    seconds: float = 0
    """The time from the first loaded worker to the last shard."""
    worker_seconds: float = 0
    """The time for which workers held their places, loading included."""


class Progress:
    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console(stderr=True)
        self._live = Live(console=self._console, transient=True, redirect_stdout=False)
        self._noted: set[str] = set()
        self._status = ""
        self._detail = ""
        self._printed_at = time.monotonic()
        self.restart()

    def restart(self) -> None:
        """Begins another run, which repeats no note that was to be given once."""
        self._total = 0
        self._done = 0
        self._history: deque[tuple[float, int]] = deque()
        self.started_at = datetime.now(UTC)
        self.work = Work()
        self._counted_at = time.monotonic()
        self._placed = 0

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def note(self, text: str, *, once: bool = False) -> None:
        """Prints a line that stays."""
        if not (once and text in self._noted):
            self._noted.add(text)
            self._console.print(Text(printable(text)), soft_wrap=True)

    def status(self, text: str) -> None:
        self._status = printable(text)
        self.tick()

    @contextmanager
    def watching(self, detail: Callable[[], str]) -> Iterator[None]:
        """Adds what `detail` says to the status, every second, while the caller waits."""

        def watch() -> None:
            while not stop.wait(1):
                self._detail = detail()
                self.tick()

        stop = threading.Event()
        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            stop.set()
            watcher.join()
            self._detail = ""

    def begin(self, total: int, done: int, title: str = "") -> None:
        """Says what a round of scoring has to do. Each round has a bar and a rate of its own."""
        self._total = total
        self._done = done
        self._history.clear()
        outlook = f"{total - done:,} tokens to score" if total > done else "nothing to score"
        if done:
            outlook = f"resuming after {done:,} tokens; {outlook}"
        self.note(f"{title}: {outlook}." if title else f"{outlook.capitalize()}.")

    def start_clock(self) -> None:
        """The rate leaves out the wait for the first worker."""
        if not self._history:
            self._history.append((time.monotonic(), self._done))

    def advance(self, tokens: int) -> None:
        self._done += tokens
        now = time.monotonic()
        self.work.tokens += tokens
        if self._history:
            self.work.seconds += now - self._history[-1][0]
        self._history.append((now, self._done))
        while len(self._history) > 2 and self._history[1][0] < now - _RATE_SECONDS:
            self._history.popleft()

    def advance_total(self, tokens: int) -> None:
        self._total += tokens

    def workers(self, scoring: int, *, loading: int, waiting: int) -> None:
        now = time.monotonic()
        self.work.worker_seconds += self._placed * (now - self._counted_at)
        self._counted_at = now
        self._placed = scoring + loading
        counts = {"scoring": scoring, "loading": loading, "waiting for a place": waiting}
        states = ", ".join(f"{count} {state}" for state, count in counts.items() if count)
        self.status(f"workers: {states}" if states else "adding up")

    def summarize(self) -> None:
        if self.rate:
            self.note(f"Done, at {self.rate:,.0f} tokens/s.")
        self._total = 0

    @property
    def rate(self) -> float:
        """This is the recent number of tokens a second. It sinks once a shard is overdue."""
        if len(self._history) < 2:
            return 0
        first_time, done_then = self._history[0]
        last_time, _ = self._history[-1]
        usual_gap = (last_time - first_time) / (len(self._history) - 1)
        end = max(last_time, time.monotonic() - usual_gap)
        return (self._done - done_then) / max(end - first_time, 1e-9)

    def tick(self) -> None:
        line = self._line()
        if self._live.is_started:
            row = Table.grid(padding=(0, 1))
            bar = ProgressBar(self._total or None, self._done, width=16)
            row.add_row(bar, Text(line, no_wrap=True, overflow="ellipsis"))
            self._live.update(row)
        elif time.monotonic() - self._printed_at >= _LINE_SECONDS:
            self._printed_at = time.monotonic()
            self._console.print(Text(line), soft_wrap=True)

    def _line(self) -> str:
        if not self._total:
            return self._status + self._detail
        parts = [f"{self._done / self._total:.0%} of {self._total:,} tokens"]
        rate = self.rate
        if rate:
            left = timedelta(seconds=round((self._total - self._done) / rate))
            parts += [f"{rate:,.0f} tokens/s", f"{left} left"]
        return " · ".join([*parts, self._status])


class QuietProgress(Progress):
    """Gives each note once, and draws no bar, since a training loop has its own."""

    def note(self, text: str, *, once: bool = True) -> None:
        super().note(text, once=True)

    def begin(self, total: int, done: int, title: str = "") -> None:
        self._history.clear()

    def summarize(self) -> None:
        pass

    def tick(self) -> None:
        pass

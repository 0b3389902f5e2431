"""Maps a function over items without another process."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import contextmanager
from typing import TypeVar

from ray_eval.core.errors import EvaluationError, InputError, summarize

T = TypeVar("T")
U = TypeVar("U")

# Most bad input shows by then, and is refused without a wait for the weights.
HEAD_START_SECONDS = 0.5


def map_here(function: Callable[[T], U], items: Sequence[T]) -> Iterator[U]:
    with as_evaluation_error():
        yield from map(function, items)


def map_beside(
    function: Callable[[T], U], items: Sequence[T], meanwhile: Callable[[], None]
) -> Iterator[U]:
    """Maps in another thread. If that takes a while, this thread calls `meanwhile`."""
    futures = [Future[U]() for _ in items]
    # A daemon, so that Ctrl-C need not wait for the item in hand.
    threading.Thread(target=_fill, args=(futures, function, items), daemon=True).start()
    try:
        done, waiting = wait(futures, HEAD_START_SECONDS, FIRST_EXCEPTION)
        if waiting and not any(future.exception() for future in done):
            meanwhile()
        yield from map_here(Future.result, futures)
    finally:
        for future in futures:
            future.cancel()


@contextmanager
def as_evaluation_error() -> Iterator[None]:
    try:
        yield
    except (InputError, EvaluationError):
        raise
    except Exception as error:
        raise EvaluationError(f"A task failed: {summarize(error)}") from error


def _fill(futures: list[Future[U]], function: Callable[[T], U], items: Sequence[T]) -> None:
    for future, item in zip(futures, items, strict=True):
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(item))
            except BaseException as error:  # also a panic in Rust, or the waiter would hang
                future.set_exception(error)
                return

"""Changes to the whole process that last for the length of a block."""

import os
import pkgutil
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Raises AttributeError if there is nothing of that name to replace."""
    before = getattr(owner, name)
    is_inherited = name not in vars(owner) and callable(before)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def find(name: str) -> Any:
    """Returns what `package.module:attribute` names, or None if the installed version lacks it."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def replaced_if_found(name: str, value: object) -> AbstractContextManager[None]:
    if find(name) is None:
        return nullcontext()
    module, _, path = name.partition(":")
    owner, _, attribute = path.rpartition(".")
    return replaced(find(f"{module}:{owner}"), attribute, value)


@contextmanager
def environment(settings: Mapping[str, str | None]) -> Iterator[None]:
    """Sets variables inside the block. None unsets one."""

    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in settings}
    apply(settings)
    try:
        yield
    finally:
        apply(before)


@contextmanager
def keeping_signal_handlers() -> Iterator[None]:
    """Takes back any handler that a library installs inside the block."""
    # Only the main thread may set one.
    numbers = signal.valid_signals() if is_main_thread() else set()
    before = {number: signal.getsignal(number) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def exit_on_sigterm() -> None:
    """Makes SIGTERM run `finally` blocks, as Ctrl-C does."""

    def leave(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    if is_main_thread():
        signal.signal(signal.SIGTERM, leave)

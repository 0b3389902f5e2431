"""Brings back why a rank did not start. vLLM only logs that, in the rank's own process."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ray_eval.core.errors import summarize
from ray_eval.core.patching import environment

_FILE = "RAY_EVAL_RANK_ERRORS"


@contextmanager
def named() -> Iterator[None]:
    """Around the start of the ranks."""
    with tempfile.NamedTemporaryFile("r") as file, environment({_FILE: file.name}):
        try:
            yield
        except Exception as error:
            if cause := file.readline().strip():
                raise RuntimeError(f"a rank failed with {cause}") from error
            raise


class Noting(logging.Handler):
    """For vLLM's logger in each rank."""

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info and record.exc_info[1]
        file = Path(os.environ.get(_FILE, ""))
        if error and "WorkerProc" in str(record.msg) and file.is_file():
            with file.open("a") as opened:
                print(summarize(error), file=opened)

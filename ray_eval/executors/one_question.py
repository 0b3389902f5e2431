"""Calls a function in a process of its own. Multiprocessing would run the user's script again."""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ray_eval.core.child import command_for
from ray_eval.core.errors import EvaluationError, InputError
from ray_eval.executors.in_process import as_evaluation_error

T = TypeVar("T")


def ask_alone(question: Callable[[], T], verbose: bool) -> T:
    log = sys.__stderr__ if verbose else subprocess.DEVNULL
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "question")
        file.write_bytes(pickle.dumps(question))
        command = command_for(answer, str(file))
        status = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        if status:
            raise EvaluationError(f"A task ended with status {status}. --verbose shows its log.")
        outcome: T = pickle.loads(file.read_bytes())
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def answer() -> None:
    file = Path(sys.argv[1])
    try:
        with as_evaluation_error():
            outcome = pickle.loads(file.read_bytes())()
    except (InputError, EvaluationError) as error:
        outcome = error
    file.write_bytes(pickle.dumps(outcome))

"""Loads llama.cpp, and turns its log into errors. It may abort, so use it only in a `Child`."""

import os
import re
import sys
from typing import Any

from ray_eval.core.errors import EvaluationError

# ggml would attach a debugger when it aborts.
os.environ["GGML_NO_BACKTRACE"] = "1"
# These change the numbers, and no result would show them.
os.environ.pop("LLAMA_ATTN_ROT_DISABLE", None)
os.environ.pop("LLAMA_MOE_RANDOM_ROUTING", None)

import llama_cpp

# The levels of its log.
_INFO = 2
_WARNING = 3
_ERROR = 4
_logged = {_INFO, _WARNING, _ERROR}
_errors: list[str] = []


def _log(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace")
    if level == _ERROR:
        _errors.append(re.sub(r"^\w+: ", "", line.strip()))  # without the function's name
    if level in _logged:
        print(line, end="", file=sys.stderr, flush=True)


_callback = llama_cpp.llama_log_callback(_log)
llama_cpp.llama_log_set(_callback, None)
llama_cpp.llama_backend_init()


def log_only_warnings() -> None:
    """Keeps the log from growing with every window."""
    _logged.discard(_INFO)


def failure(what: str) -> EvaluationError:
    """Returns an error with the first cause that llama.cpp has logged."""
    cause = f": {_errors[0]}" if _errors else ""
    _errors.clear()
    return EvaluationError(f"llama.cpp {what}{cause}")


def filled(parameters: Any, **values: object) -> Any:
    """Sets a C structure's fields. ctypes would accept a name that this version lacks."""
    for name, value in values.items():
        if not hasattr(type(parameters), name):
            raise EvaluationError(
                f"llama-cpp-python {llama_cpp.__version__} has no setting {name!r}. Install the "
                "version that ray-eval[llama-cpp] asks for."
            )
        setattr(parameters, name, value)
    return parameters


def load_model(path: str, **settings: object) -> Any:
    """Takes the fields of `llama_model_params`."""
    parameters = filled(llama_cpp.llama_model_default_params(), **settings)
    model = llama_cpp.llama_model_load_from_file(os.fsencode(path), parameters)
    if not model:
        raise failure("cannot load it")
    return model

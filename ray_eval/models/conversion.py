"""Makes a folder in Transformers' format out of a checkpoint that is not one."""

import json
import os
import re
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import IO

from ray_eval.core.errors import EvaluationError
from ray_eval.engines.base import EngineSpec
from ray_eval.models.file_names import without_optimizers
from ray_eval.models.scripts import changed_code
from ray_eval.models.sources import Converted, Made, Merged

Held = tuple[str, str | None]
"""The name and revision to give to a loader."""

_LAST_BYTES = 400


def make(source: Made, inputs: list[Held], target: Path) -> None:
    """`inputs` has the held form of each of `inputs_of(source)`."""
    if isinstance(source, Converted):
        [(checkpoint, _)] = inputs
        _convert(source, checkpoint, target)
        return
    (base, base_revision), (given, given_revision) = inputs
    spec = EngineSpec(
        engine="torch",
        model=base,
        dtype="auto",
        device="cpu",
        longest_window=0,
        revision=base_revision,
        trust_remote_code=source.trust_remote_code,
        unused_weights=source.unused_weights,
    )
    if isinstance(source, Merged):
        from ray_eval.engines.torch.merging import save_merged

        spec = replace(spec, dtype=source.dtype, vocabulary=source.resized_to)
        save_merged(spec, given, given_revision, target)
    else:
        from ray_eval.engines.torch.conversion import save_restored

        if source.given.file:
            files = [Path(given)]
        else:
            names = without_optimizers([name for name, _ in source.given.sizes])
            files = [Path(given, name) for name in names]
        spec = replace(spec, options={"hf_overrides": json.loads(source.overrides)})
        save_restored(spec, files, source.key, target)


def _convert(source: Converted, checkpoint: str, target: Path) -> None:
    """Runs the command without a shell, so a checkpoint's name stays one argument."""
    places = {"{source}": checkpoint, "{target}": str(target)}
    words = [_filled(word, places) for word in source.command]
    with tempfile.TemporaryFile() as log:
        try:
            status = subprocess.call(
                words, cwd=source.run_in, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        except OSError as error:
            raise EvaluationError(
                f"its convert command did not start ({error.strerror}: {error.filename})."
            ) from None
        if status:
            raise EvaluationError(
                f"its convert command ended with status {status}: {_last_line(log)}"
            )
    if not (target / "config.json").exists():
        raise EvaluationError("its convert command left no config.json in {target}.")
    changed = changed_code(source.scripts)
    if changed:
        raise EvaluationError(
            f"{changed} is not as it was on the driver when the job began. Give every node the "
            "same code, and run the job again."
        )


def _last_line(log: IO[bytes]) -> str:
    size = log.seek(0, os.SEEK_END)
    log.seek(max(size - _LAST_BYTES, 0))
    lines = log.read().decode(errors="replace").strip().splitlines()
    return lines[-1] if lines else ""


def _filled(word: str, places: dict[str, str]) -> str:
    return re.sub("{source}|{target}", lambda found: places[found[0]], word)

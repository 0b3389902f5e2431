"""Makes a folder in Transformers' format out of a checkpoint that is not one."""

import json
import re
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from ray_eval.core.errors import EvaluationError
from ray_eval.engines.base import EngineSpec
from ray_eval.models.sources import Converted, Made, Merged

Held = tuple[str, str | None]
"""The name and revision to give to a loader."""

_LAST_BYTES = 400


def make(source: Made, inputs: list[Held], target: Path) -> None:
    if isinstance(source, Converted):
        _convert(source, inputs[0][0], target)
        return
    (base, revision), given = inputs
    spec = EngineSpec("torch", base, "auto", "cpu", 0, None, revision, 1, source.trust_remote_code)
    spec = replace(spec, unused_weights=source.unused_weights)
    if isinstance(source, Merged):
        from ray_eval.engines.torch.conversion import save_merged

        save_merged(replace(spec, dtype=source.dtype), *given, target)
    else:
        from ray_eval.engines.torch.conversion import save_restored

        names = [""] if source.given.file else [name for name, _ in source.given.sizes]
        spec = replace(spec, options={"hf_overrides": json.loads(source.overrides)})
        save_restored(spec, [Path(given[0], name) for name in names], source.key, target)


def _convert(source: Converted, checkpoint: str, target: Path) -> None:
    """No shell reads the command, so a checkpoint's name stays one argument."""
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
        log.seek(max(log.seek(0, 2) - _LAST_BYTES, 0))
        last = "".join(log.read().decode(errors="replace").strip().splitlines()[-1:])
    if status:
        raise EvaluationError(f"its convert command ended with status {status}: {last}")
    if not (target / "config.json").exists():
        raise EvaluationError("its convert command left no config.json in {target}.")


def _filled(word: str, places: dict[str, str]) -> str:
    return re.sub("{source}|{target}", lambda found: places[found[0]], word)

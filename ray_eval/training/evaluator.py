"""Scores a model that is being trained."""

import contextlib
import operator
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import polars as pl
from torch import nn

from ray_eval.core.errors import EvaluationError, InputError
from ray_eval.core.files import Location
from ray_eval.core.progress import Progress, QuietProgress
from ray_eval.engines.isolation import keeping_random_state
from ray_eval.engines.live.borrowing import borrowed
from ray_eval.engines.live.ranks import Ranks, is_first_process
from ray_eval.models.live import Series, given_tokenizer
from ray_eval.report.warnings import contexts_asked, warnings_about
from ray_eval.spec.job import Watch
from ray_eval.spec.job_file import make_job
from ray_eval.store.opening import open_store
from ray_eval.store.records import Result
from ray_eval.training.callbacks import Schedule
from ray_eval.training.live_job import LiveJob, LiveResult
from ray_eval.training.series import DEFAULT_SERIES
from ray_eval.training.writing import Writer

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_PATIENCE = 10  # seconds for the store, for which every rank waits


class Evaluator:
    """Prepares corpora once, and then scores a live model on them whenever it is called.

    `corpora`, `protocols`, `suites`, `out`, `track`, `watch`, `confidence` and `keep_tokens` are a
    job's keys, but without `out` nothing is stored. `series`, `recipe` and `tags` are a model's.
    `tokenizer` is one of Transformers, the name or folder of one, or a list of characters. Results
    are called `SERIES/step-N`. Under the default `series`, runs that start over become `training-2`
    and so on. `batch_tokens` bounds one forward pass.
    """

    def __init__(
        self,
        corpora: Any,
        tokenizer: Any,
        protocols: Any = "sliding",
        *,
        out: str | os.PathLike[str] | None = None,
        series: str = DEFAULT_SERIES,
        recipe: str | None = None,
        tags: str | Sequence[str] = (),
        suites: Mapping[str, Any] | None = None,
        track: str | Sequence[str] = (),
        watch: Watch | Mapping[str, Any] | None = None,
        confidence: bool = False,
        keep_tokens: bool = False,
        batch_tokens: int | None = None,
    ) -> None:
        self._arguments = {name: value for name, value in locals().items() if name != "self"}
        if out is None and (track or watch or keep_tokens):
            raise InputError("track, watch and keep_tokens need a store. Give the evaluator `out`.")
        options = {} if batch_tokens is None else {"max_num_batched_tokens": batch_tokens}
        model = {"source": "live", "series": series, "engine_options": options}
        labels = {"recipe": recipe, "tags": [tags] if isinstance(tags, str) else tags}
        keys = {
            "models": model | labels,
            "corpora": corpora,
            "protocols": protocols,
            "name": series,
        }
        keys["suites"] = suites or {}
        more = {"track": track, "confidence": confidence, "keep_tokens": keep_tokens}
        stored = {} if out is None else {"out": out, "watch": watch or {}, "patience": _PATIENCE}
        job = make_job(keys | more | stored)
        self._progress = QuietProgress()
        self._contexts = contexts_asked(job)
        self._fails_on_regression = job.watch.fail_on_regression
        with keeping_random_state(()):
            named = Series(job.models[0], given_tokenizer(tokenizer))
            self._job = LiveJob(job, named, self._progress, batch_tokens)
        self._writer = None
        if out is not None:
            # The caller may change its folder while it trains.
            job = job.model_copy(update={"out": Location.parse(job.out).url})
            if is_first_process():
                open_store(job.out, writes=True)  # so that a bad path shows before training
            self._writer = Writer(job, self._job.suites, self._progress)
            weakref.finalize(self, _flush_or_warn, self._writer, self._progress)

    def __call__(
        self,
        model: nn.Module,
        step: int | None = None,
        *,
        group: "ProcessGroup | bool | None" = None,
    ) -> pl.DataFrame:
        """Returns the model's rows of `results`. It leaves the model and the process as they were.

        Under `torch.distributed` every rank of `group` calls it, by default all of them. With
        `group=False`, this process scores alone. With `fail_on_regression` the other groups must
        call it too, and a regression raises `EvaluationError` on every rank, once it is stored.
        """
        if not isinstance(model, nn.Module):
            raise InputError(f"The model is a {type(model).__name__}. Give a torch.nn.Module.")
        self._progress.restart()
        with borrowed(model) as module:
            ranks = Ranks(group)
            call = self._score(module, _whole_number(step), ranks)
            results, regressions = ranks.from_first(partial(self._finish, call, ranks.writes))
            if self._fails_on_regression and group not in (None, False):
                # For the other groups.
                results, regressions = Ranks().from_first(lambda: (results, regressions))
        rows = Result.to_frame(results)
        self._fail_on(regressions, rows)
        return rows

    def start_from(self, step: int) -> None:
        """Says that training begins at step 0, or resumes from a later one. The callbacks call it.

        Without it, the step of the first call decides.
        """
        start = _whole_number(step)
        if self._writer and start is not None:
            self._writer.start_from(start)

    def flush(self) -> None:
        """Stores any results that had to wait for the store, or raises `EvaluationError`."""
        if self._writer:
            self._writer.flush()
            self._fail_on(self._writer.take_regressions(), Result.to_frame([]))

    def for_transformers(
        self, every: int, *, log: Callable[[dict[str, float]], None] | None = None
    ) -> Any:
        """A callback for the Trainer. With `log=trainer.log`, its own loggers get the figures."""
        from ray_eval.training.transformers import EvaluatorCallback

        return EvaluatorCallback(self._schedule(every), log)

    def for_lightning(self, every: int, *, attribute: str | None = None) -> Any:
        """A callback for Lightning. `attribute` names the part of the module that gives logits."""
        from ray_eval.training.lightning import EvaluatorCallback

        return EvaluatorCallback(self._schedule(every), attribute)

    def __reduce__(self) -> tuple[Any, ...]:
        """A trainer that spawns its ranks pickles its callbacks. Each rank then prepares anew."""
        return partial(Evaluator, **self._arguments), ()

    def _schedule(self, every: int) -> Schedule:
        return Schedule(self, _period(every), self._job.suites)

    def _score(self, module: nn.Module, step: int | None, ranks: Ranks) -> list[LiveResult]:
        try:
            return self._job.score(module, step, ranks)
        except EvaluationError as error:
            if self._writer and ranks.writes:
                self._writer.write_failure(step, error)
            raise

    def _finish(self, call: list[LiveResult], writes: bool) -> tuple[list[Result], list[str]]:
        """Returns the results, and a sentence for each regression."""
        results = [live.result() for live in call]
        if not writes:
            return results, []
        for warning in warnings_about(results, self._contexts):
            self._progress.note(warning)
        if not self._writer:
            return results, []
        return self._writer.write(call), self._writer.take_regressions()

    def _fail_on(self, regressions: list[str], rows: pl.DataFrame) -> None:
        if regressions and self._fails_on_regression:
            raise EvaluationError("\n".join(regressions), rows)


def _flush_or_warn(writer: Writer, progress: Progress) -> None:
    """Makes a last try when the evaluator is dropped or Python exits, where nobody could catch."""
    try:
        writer.flush()
    except EvaluationError as error:
        progress.note(f"Error: {error}")


def _whole_number(step: Any) -> int | None:
    if step is None:
        return None
    with contextlib.suppress(TypeError):
        if operator.index(step) >= 0:
            return int(step)
    raise InputError(f"The step is {step!r}. Give a whole number, from 0 on.")


def _period(every: Any) -> int:
    if type(every) is not int or every < 1:
        raise InputError(f"`every` is {every!r}. Give a number of steps, from 1 on.")
    return every

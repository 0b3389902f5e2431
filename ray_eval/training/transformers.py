"""The callback for the Transformers Trainer."""

from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback

from ray_eval.training.callbacks import Evaluate, Schedule


class EvaluatorCallback(TrainerCallback):  # type: ignore[misc]
    def __init__(
        self, evaluator: Evaluate, every: int, log: Callable[[dict[str, float]], None] | None
    ) -> None:
        self._schedule, self._log = Schedule(evaluator, every), log

    def on_train_begin(self, args: Any, state: Any, control: Any, **held: Any) -> None:
        self._schedule.begin(state.global_step)
        self.on_step_end(args, state, control, **held)

    # Not at the end of training, by when the model may be its best checkpoint.
    def on_step_end(self, args: Any, state: Any, control: Any, **held: Any) -> None:
        step, should_log = state.global_step, control.should_log
        is_last = control.should_training_stop
        if values := self._schedule.values(held["model"], step, is_last):
            logs = {f"eval_{name}": value for name, value in values.items()}
            self._log(logs) if self._log else state.log_history.append(logs | {"step": step})
            control.should_log = should_log  # which logging clears, and the loss is yet to come

    on_epoch_end = on_step_end  # where an early stop shows

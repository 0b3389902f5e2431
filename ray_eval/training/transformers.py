"""The callback for the Transformers Trainer."""

from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback

from ray_eval.training.callbacks import Schedule


class EvaluatorCallback(TrainerCallback):  # type: ignore[misc]
    def __init__(self, schedule: Schedule, log: Callable[[dict[str, float]], None] | None) -> None:
        self._schedule = schedule
        self._log = log

    def on_train_begin(self, args: Any, state: Any, control: Any, **held: Any) -> None:
        self._schedule.begin(state.global_step)
        self.on_step_end(args, state, control, **held)

    # Not at the end of training, by when the model may be its best checkpoint.
    def on_step_end(self, args: Any, state: Any, control: Any, **held: Any) -> None:
        step = state.global_step
        values = self._schedule.values(held["model"], step, control.should_training_stop)
        logs = {f"eval_{name}": value for name, value in values.items()}
        if logs and self._log:
            should_log = control.should_log
            self._log(logs)
            control.should_log = should_log  # logging clears it, and the loss is yet to come
        elif logs:
            state.log_history.append(logs | {"step": step})

    on_epoch_end = on_step_end  # where an early stop shows

    def on_train_end(self, args: Any, state: Any, control: Any, **held: Any) -> None:
        self._schedule.end()

"""The callback for Lightning."""

import operator
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ray_eval.core.errors import InputError
from ray_eval.training.callbacks import Evaluate, Schedule

# It goes by two names, whose classes do not mix.
if not TYPE_CHECKING and "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
    from pytorch_lightning import Callback, LightningModule
else:
    from lightning.pytorch import Callback, LightningModule


class EvaluatorCallback(Callback):  # type: ignore[misc]
    def __init__(self, evaluator: Evaluate, every: int, attribute: str | None) -> None:
        self._schedule = Schedule(evaluator, every)
        self._attribute = attribute

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._schedule.begin(trainer.global_step)
        self._evaluate(trainer, module)

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        self._evaluate(trainer, module)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._evaluate(trainer, module, is_last=True)
        self._schedule.end()

    def _evaluate(self, trainer: Any, module: Any, is_last: bool = False) -> None:
        step = trainer.global_step
        with trainer.precision_plugin.forward_context():
            values = self._schedule.values(self._model(trainer, module), step, is_last)
        trainer.callback_metrics.update({name: torch.tensor(v) for name, v in values.items()})
        for logger in trainer.loggers if values else ():
            logger.log_metrics(values, step)

    def _model(self, trainer: Any, module: Any) -> nn.Module:
        """A LightningModule need not have a forward pass."""
        parts = [
            name for name, part in module.named_children() if any(True for _ in part.parameters())
        ]
        if not self._attribute and type(module).forward is not LightningModule.forward:
            found: nn.Module = trainer.model
        elif self._attribute or len(parts) == 1:
            found = operator.attrgetter(self._attribute or parts[0])(module)
        else:
            raise InputError(
                f"{type(module).__name__} has no forward pass. Name the part that gives logits, as "
                f"in for_lightning(attribute=...). It has: {', '.join(parts)}."
            )
        return found

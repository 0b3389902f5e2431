"""The callback for Lightning."""

import operator
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ray_eval.core.errors import BrokenModel, InputError
from ray_eval.engines.live.wrappers import callable_part
from ray_eval.training.callbacks import Schedule

# It goes by two names, whose classes do not mix.
if not TYPE_CHECKING and "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
    from pytorch_lightning import Callback, LightningModule
else:
    from lightning.pytorch import Callback, LightningModule


class EvaluatorCallback(Callback):  # type: ignore[misc]
    def __init__(self, schedule: Schedule, attribute: str | None) -> None:
        self._schedule = schedule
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
        if not self._schedule.is_due(step, is_last):
            return
        model = self._model(trainer, module)
        try:
            with trainer.precision_plugin.forward_context():
                values = self._schedule.values(model, step, is_last)
        except BrokenModel as error:
            if model is not trainer.model:
                raise
            raise BrokenModel(f"{error} {_cure(module)}") from error
        trainer.callback_metrics.update({name: torch.tensor(v) for name, v in values.items()})
        for logger in trainer.loggers if values else ():
            logger.log_metrics(values, step)

    def _model(self, trainer: Any, module: Any) -> nn.Module:
        """A LightningModule need not have a forward pass."""
        root: nn.Module = trainer.model
        if not self._attribute and type(module).forward is not LightningModule.forward:
            return root
        parts = _parts(module)
        if not self._attribute and len(parts) != 1:
            raise InputError(f"{type(module).__name__} has no forward pass. {_cure(module)}")
        return callable_part(root, operator.attrgetter(self._attribute or parts[0])(module))


def _parts(module: nn.Module) -> list[str]:
    return [name for name, part in module.named_children() if _has_weights(part)]


def _has_weights(part: nn.Module) -> bool:
    """Without `use_orig_params`, FSDP leaves plain tensors in place of a layer's parameters."""
    weights = [getattr(layer, "weight", None) for layer in part.modules()]
    buffers = {id(buffer) for buffer in part.buffers()}  # such as the weights of a loss's classes
    found = [*part.parameters(), *weights]
    return any(isinstance(weight, Tensor) and id(weight) not in buffers for weight in found)


def _cure(module: nn.Module) -> str:
    return (
        "Name the part that gives logits, as in for_lightning(attribute=...). It has: "
        f"{', '.join(_parts(module))}."
    )

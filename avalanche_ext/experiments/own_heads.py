"""Our methods keep a head per task on any model. For a fair comparison, a baseline gets the same on a user's model."""

import copy
from typing import Any

import torch
from avalanche.models import DynamicModule, MultiHeadClassifier, MultiTaskModule
from torch import Tensor, nn

from avalanche_ext.inspection.capture import watching


def with_head_per_task(model: nn.Module, example: Tensor) -> nn.Module:
    """A model stays as it is if it has heads of Avalanche's already, or if no plain linear layer ends it."""
    weighted = {
        name: layer for name, layer in model.named_modules() if any(p.dim() > 1 for p in layer.parameters(False))
    }
    if any(isinstance(layer, DynamicModule) for layer in model.modules()) or not weighted:
        return model
    calls: list[tuple[str, Any]] = []
    copied = copy.deepcopy(model).eval()
    layers = {name: copied.get_submodule(name) for name in weighted}
    with torch.no_grad(), watching(layers, lambda name, _, args, __: calls.append((name, args[0]))):
        copied(example)
    (name, features), earlier = calls[-1], [name for name, _ in calls[:-1]]
    is_head = (
        name and type(weighted[name]) is nn.Linear and name not in earlier and features.shape[:-1] == (len(example),)
    )
    return HeadPerTask(model, name) if is_head else model


class HeadPerTask(MultiTaskModule):
    """The model's own code runs around the head, so it may go on after it, as with a log-softmax."""

    def __init__(self, model: nn.Module, name: str) -> None:
        super().__init__()
        self.model, self._name = model, name
        model.set_submodule(name, _TaskHeads(model.get_submodule(name)))

    def forward(self, x: Tensor, task_labels: Tensor | int | None) -> Any:
        return self.forward_all_tasks(x) if task_labels is None else self.forward_single_task(x, task_labels)

    def forward_single_task(self, x: Tensor, task_label: Any) -> Any:
        vars(self.model.get_submodule(self._name))["task_labels"] = task_label
        return self.model(x)


class _TaskHeads(nn.Module):
    def __init__(self, linear: Any) -> None:
        super().__init__()
        self.heads = MultiHeadClassifier(linear.in_features, linear.out_features, masking=False)
        self.task_labels: Any = 0

    def forward(self, features: Tensor) -> Tensor:
        # Avalanche's multi-head classifier fails under autocast when a batch mixes tasks.
        with torch.autocast(features.device.type, enabled=False):
            return self.heads(features.float(), self.task_labels)

"""The one way in which a model is called on inputs."""

import torch
from torch import nn

from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.inspection.copies import with_values
from avalanche_ext.inspection.heads import from_avalanche, unwrapped
from avalanche_ext.inspection.nests import Nest, row_count, tensors_in
from avalanche_ext.inspection.tensors import NamedTensors


class ModelCall:
    """Calls a model, or any copy of it, with the task label if it takes one.

    Given a tensor of labels, Avalanche pads logits with zeros to the widest head, so that a later task's classes
    could outvote an old task's. One plain label avoids that, and is faster.
    """

    def __init__(self, model: nn.Module) -> None:
        self.is_multi_task = isinstance(unwrapped(model), from_avalanche("MultiTaskModule"))
        self._takes_one_label: bool | None = None

    def __call__(self, model: nn.Module, x: Nest, task: int) -> Nest:
        if not self.is_multi_task:
            return model(x)
        if self._takes_one_label is None:
            self._takes_one_label = _accepts_one_label(unwrapped(model), x, task)
        if self._takes_one_label:
            return model(x, task)
        outputs = model(x, torch.full((row_count(x),), task, device=next(tensors_in(x)).device))
        heads = [m for m in model.modules() if isinstance(m, from_avalanche("MultiHeadClassifier"))]
        if len(heads) == 1 and isinstance(outputs, torch.Tensor):
            return outputs[:, : len(heads[0].get_parameter(f"classifiers.{task}.classifier.weight"))]
        return outputs


def _accepts_one_label(model: nn.Module, x: Nest, task: int) -> bool:
    if any(map(nn.parameter.is_lazy, model.parameters())):
        return True
    try:
        with torch.no_grad(), private_randomness(next(tensors_in(x)).device):
            with_values(NamedTensors(model), {}).model.eval()(x, task)
    except (TypeError, AttributeError, NotImplementedError):
        return False
    return True

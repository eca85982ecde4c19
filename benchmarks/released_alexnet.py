"""AlexNet as GPM's released code evaluates it, to tell how much of a published figure rests on that."""

from collections.abc import Sequence

from torch import Tensor, nn

from avalanche_ext import models
from avalanche_ext.models.layers import DroppedMaxPool


class _PlainInEvaluation(DroppedMaxPool):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) if self.training else nn.functional.max_pool2d(x, 2).relu()


def alexnet(input_shape: Sequence[int], classes: int, width: float = 1) -> nn.Module:
    """Trains exactly as ours does, but normalises each test batch by its own statistics."""
    *body, head = models.alexnet(input_shape, classes, width)
    return models.MultiHead(nn.Sequential(*map(_as_released, body)), head.in_features, classes)


def _as_released(layer: nn.Module) -> nn.Module:
    if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
        return type(layer)(layer.num_features, track_running_stats=False)
    return _PlainInEvaluation(layer.p) if isinstance(layer, DroppedMaxPool) else layer

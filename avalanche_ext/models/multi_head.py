from typing import Any

import torch
from avalanche.models import MultiHeadClassifier, MultiTaskModule
from torch import Tensor, nn


class MultiHead(MultiTaskModule):
    """`body`, which returns `features` numbers per sample, under a linear head of `classes` outputs per task."""

    def __init__(self, body: nn.Module, features: int, classes: int) -> None:
        super().__init__()
        self.body = body
        self.head = MultiHeadClassifier(features, classes, masking=False)

    def forward(self, x: Tensor, task_labels: Tensor | int | None) -> Any:
        features = self.body(x)
        # Avalanche's multi-head classifier fails under autocast when a batch mixes tasks.
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                with torch.autocast(device_type, enabled=False):
                    return self.head(features.float(), task_labels)
        return self.head(features, task_labels)

    def forward_single_task(self, x: Tensor, task_label: int) -> Tensor:
        return self.forward(x, task_label)

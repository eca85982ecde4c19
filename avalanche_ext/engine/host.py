"""All that the engine asks of the training loop that drives it."""

from collections.abc import Iterable
from typing import Any, Protocol, TypeAlias

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor, nn

from avalanche_ext.inspection.nests import Nest
from avalanche_ext.inspection.targets import Targets

Batch: TypeAlias = list[Nest]  # inputs, targets, and whatever else the dataset gives


class Host(Protocol):
    """A host calls the engine in the order that `Engine` describes, and answers these questions."""

    seed: int
    dataset: AvalancheDataset  # what the task in progress trains on

    @property
    def optimizer(self) -> torch.optim.Optimizer: ...

    @property
    def batch_sizes(self) -> tuple[int, int]:
        """For training and for evaluation."""

    @property
    def position(self) -> tuple[int, int]:
        """How many steps and how many epochs of the task are done."""

    @property
    def length(self) -> tuple[int, int]:
        """How many steps and how many epochs the task takes, unless it stops early."""

    @property
    def rate_share(self) -> float:
        """The learning rate, as a share of the one that the task began with."""

    @property
    def targets(self) -> Targets: ...

    @property
    def has_own_loss(self) -> bool:
        """Whether the model computes its loss, so that there is no criterion."""

    @property
    def calls_model_directly(self) -> bool:
        """Whether the outputs depend on a batch's inputs alone. A user's `forward` may read its other columns."""

    def prepared(self, batch: Batch) -> Batch:
        """A batch that was read from the data, as the model receives it in evaluation."""

    def rows_of(self, task: int) -> Batch | None:
        """The task's rows of the step's batch, or None if it has none."""

    def outputs_of(self, task: int) -> Nest:
        """The outputs for those rows, after the forward pass."""

    def forward(self, batch: Batch, task: int, model: nn.Module | None = None) -> Nest:
        """Runs a batch of one task through the live model, or through a copy of it."""

    def loss(self, batch: Batch, outputs: Nest, task: int, model: nn.Module | None = None) -> Tensor: ...

    def validation_data(self, task: int | None) -> AvalancheDataset | None: ...

    def stop(self) -> None:
        """Ends the task after this epoch."""

    def schedule(self) -> dict[str, Any]:
        """The learning rates and the schedulers' state, as plain numbers."""

    def restore_schedule(self, schedule: dict[str, Any]) -> None: ...

    def mean_over_processes(self, value: Tensor) -> Tensor: ...

    def require_same_on_all_processes(self, moment: str, tensors: Iterable[Tensor]) -> None: ...

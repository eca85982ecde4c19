"""All that a method asks of the Avalanche strategy that it trains in."""

from collections.abc import Iterable, Sized
from typing import Protocol, TypeAlias

import torch
from avalanche.benchmarks.scenarios import DatasetExperience
from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor, nn

from avalanche_ext.inspection.nests import Nest

Batch: TypeAlias = list[Nest]  # inputs, targets, and whatever else the dataset gives


class Clock(Protocol):
    train_exp_counter: int
    train_exp_epochs: int
    train_exp_iterations: int


class Host(Protocol):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    device: torch.device
    plugins: list[object]
    clock: Clock
    train_epochs: int
    train_mb_size: int
    eval_mb_size: int
    is_training: bool
    experience: DatasetExperience
    adapted_dataset: AvalancheDataset
    dataloader: Sized
    mbatch: Batch
    mb_output: Nest
    loss: Tensor
    retain_graph: bool
    _criterion: object
    _eval_streams: Iterable[Iterable[DatasetExperience]]

    def forward(self) -> Nest: ...

    def criterion(self) -> Tensor: ...

    def stop_training(self) -> None: ...

    def _train_cleanup(self) -> None: ...

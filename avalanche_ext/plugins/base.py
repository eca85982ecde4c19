"""What a method's plugins share: the task in progress, and state that can be saved and rolled back."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch
from avalanche.core import SupervisedPlugin
from torch import Tensor

from avalanche_ext.compat.batches import read
from avalanche_ext.core.capture import Forward
from avalanche_ext.core.memory import ORIGIN, TaskMemory
from avalanche_ext.core.plan import Plan, Policy, Role
from avalanche_ext.core.slots import Slots, Values
from avalanche_ext.errors import NoRoomWarning

SAMPLE_BATCH = 64
MAX_SAMPLE_BYTES = 16 * 2**20


@dataclass
class Task:
    """The task in progress. Plugins hand each other their results through it."""

    label: int
    returning: bool  # finished before
    continues: bool  # a further experience of a stream without labels, which may change nothing of its own
    slots: Slots
    roles: dict[str, Role] = field(default_factory=dict)
    policies: dict[str, Policy] = field(default_factory=dict)
    trained: set[str] = field(default_factory=set)
    held_out: tuple[Tensor, Tensor] | None = None
    similar: dict[str, list[int]] = field(default_factory=dict)  # by layer, nearest first
    chosen: dict[str, list[int]] = field(default_factory=dict)  # by layer, the top k: similar or not
    nearest: list[int] = field(default_factory=list)  # similar at any layer, nearest first
    parents: dict[str, int] = field(default_factory=dict)  # by tensor, the task that it starts from
    masks: Values = field(default_factory=dict)
    changes: dict[str, int] = field(default_factory=dict)
    mask_bytes: int = 0
    passenger: Tensor | None = None  # inputs that ride along in the next forward pass
    passenger_logits: Tensor | None = None

    @property
    def frozen(self) -> set[str]:
        return self.slots.parameters.keys() - self.trained

    def names(self, *kinds: Policy | Role) -> list[str]:
        return [name for name in self.policies if self.policies[name] in kinds or self.roles[name] in kinds]

    def start_change(self, memory: TaskMemory, name: str) -> int:
        return memory.state["tasks"][self.parents[name]]["changes"][name] if name in self.parents else ORIGIN


class Strategy(Protocol):
    """A strategy as its method plugins see it."""

    task: Task
    memory: TaskMemory
    plan: Plan

    def showing(self, task: int, values: Values) -> AbstractContextManager[Forward]: ...

    def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: Any) -> None: ...


class MethodPlugin(SupervisedPlugin):
    """`state` is all that outlives a task: a tree of dicts and lists whose tensors are replaced, never written to."""

    def __init__(self) -> None:
        super().__init__()
        self.state: dict[str, Any] = {}

    def release(self) -> None:
        """Drop what the task in progress needed, whether it finished or failed."""

    def fullness(self, strategy: Strategy) -> dict[str, float]:
        """By weight, the share that finished tasks have used up."""
        return {}


def sample_batches(dataset: Any, count: int, device: torch.device) -> Iterator[Sequence[Tensor]]:
    """Up to `count` random samples, without augmentation. Experiences are often sorted by class."""
    for batch in read(dataset.eval(), torch.randperm(len(dataset))[:count], SAMPLE_BATCH):
        yield batch[0].to(device), batch[1].to(device)


def sample(dataset: Any, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """As `sample_batches`, in one batch, with fewer samples where they are large."""
    dataset = dataset.eval()
    count = affordable(dataset, count)
    batch = next(read(dataset, torch.randperm(len(dataset))[:count], count))
    return batch[0].to(device), batch[1].to(device)


def affordable(dataset: Any, count: int) -> int:
    return min(count, max(16, MAX_SAMPLE_BYTES // dataset.collate_fn([dataset[0]])[0].nbytes))


def planned_steps(strategy: Strategy) -> int:
    return len(strategy.dataloader) * strategy.train_epochs


def warn_if_full(strategy: Strategy, fullness: dict[str, float], consequence: str) -> None:
    if full := [name for name, share in fullness.items() if share > 0.999]:
        message = f"No room is left in {', '.join(full)} for task {strategy.task.label} and later ones. {consequence}"
        if set(full) - strategy.reported_full:
            warnings.warn(message, NoRoomWarning, stacklevel=2)
        strategy.reported_full.update(full)


_Plugin = TypeVar("_Plugin")


def find_plugin(plugins: Iterable[object], kind: type[_Plugin]) -> _Plugin:
    return next(plugin for plugin in plugins if isinstance(plugin, kind))

"""Avalanche's growing classifiers, seen one task at a time."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from avalanche.models import DynamicModule, IncrementalClassifier, MultiHeadClassifier, MultiTaskModule
from avalanche.models.dynamic_modules import avalanche_model_adaptation
from torch import Tensor, nn

from avalanche_ext.compat.experiences import TaskDescription
from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.core.slots import Slots, Structure

ABSENT_CLASS = -1000.0  # the logit that Avalanche gives a masked class


class Heads:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        named = list(model.named_modules())
        self.multi_heads = {name: m for name, m in named if isinstance(m, MultiHeadClassifier)}
        self.grows = any(isinstance(module, DynamicModule) for _, module in named)
        self._prefixes = tuple(
            f"{name}." if name else ""
            for name, m in named
            if isinstance(m, MultiHeadClassifier | IncrementalClassifier)
        )
        self._takes_one_label: bool | None = None
        self._ungrown = [Structure(module) for name, module in named if f"{name}.".lstrip(".") in self._prefixes]

    def shrink(self) -> None:
        """Back to the heads that the model was built with."""
        for structure in self._ungrown:
            structure.restore()

    def in_head(self, name: str) -> bool:
        return name.startswith(self._prefixes)

    def common_name(self, name: str) -> str:
        """Every task's head goes by one name, with `*` for the task label."""
        if self.multi_heads and self.in_head(name):
            return re.sub(r"((?:^|\.)(?:classifiers\.|active_units_T))-?\d+", r"\1*", name)
        return name

    @contextmanager
    def only(self, task: int) -> Iterator[Slots]:
        """Hide the other tasks' heads, so that nothing done inside grows with the number of tasks."""
        hidden = [(head, head.classifiers._modules, head._buffers) for head in self.multi_heads.values()]
        try:
            for head, modules, buffers in hidden:
                vars(head.classifiers)["_modules"] = {key: modules[key] for key in [str(task)] if key in modules}
                vars(head)["_buffers"] = {key: buffers[key] for key in [f"active_units_T{task}"] if key in buffers}
            yield Slots(self.model, self.common_name)
        finally:
            for head, modules, buffers in hidden:
                vars(head.classifiers)["_modules"], vars(head)["_buffers"] = modules, buffers

    def slots(self, task: int) -> Slots:
        with self.only(task) as slots:
            return slots

    def adapt(self, task: TaskDescription, device: torch.device, seed: int) -> None:
        """Grow a head that depends on the seed and the label alone, whether for training or for evaluation."""
        dynamic = [(m, m.training) for m in self.model.modules() if isinstance(m, DynamicModule)]
        for module, _ in dynamic:
            module.training = True  # In evaluation mode Avalanche would mask every class of a new head.
            for name, buffer in module._buffers.items():
                # Adaptation writes to them in place, which `Structure` could not undo.
                module._buffers[name] = None if buffer is None else buffer.clone()
        with private_randomness(device, seed, "head", task.task_label):
            avalanche_model_adaptation(self.model, task)
        for module, training in dynamic:
            module.training = training
        self.model.to(device)

    def call(self, x: Tensor, task: int) -> Tensor:
        """Given a tensor of labels, Avalanche pads logits with zeros to the widest head, so that a later task's
        classes could outvote an old task's. One plain label avoids that, and is faster.
        """
        if not isinstance(self.model, MultiTaskModule):
            return self.model(x)
        if self._takes_one_label is None:
            self._takes_one_label = self._accepts_one_label(x, task)
        if self._takes_one_label:
            return self.model(x, task)
        logits = self.model(x, torch.full((len(x),), task, device=x.device))
        widths = [head.classifiers[str(task)].classifier.out_features for head in self.multi_heads.values()]
        return logits[:, : widths[0]] if len(widths) == 1 else logits

    def _accepts_one_label(self, x: Tensor, task: int) -> bool:
        if any(map(nn.parameter.is_lazy, self.model.parameters())):
            return True
        structure = Structure(self.model)
        try:
            with Slots(self.model).showing({}), private_randomness(x.device):
                self.model(x, task)
        except (TypeError, AttributeError, NotImplementedError):
            return False
        finally:
            structure.restore()
        return True


def widen(logits: Tensor, width: int) -> Tensor:
    missing = width - logits.shape[1]
    return nn.functional.pad(logits, (0, missing), value=ABSENT_CLASS) if missing > 0 else logits


def merge(parts: Sequence[Tensor], rows: Sequence[Tensor]) -> Tensor:
    """Put the logits of several tasks back in the batch's order."""
    if parts[0].dim() == 2:
        width = max(part.shape[1] for part in parts)
        parts = [widen(part, width) for part in parts]
    return torch.cat(list(parts))[torch.cat(list(rows)).argsort()]

"""Avalanche's growing classifiers, seen one task at a time."""

import copy
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.inspection.copies import with_values, without_values
from avalanche_ext.inspection.structure import Structure
from avalanche_ext.inspection.tensors import NamedTensors


def from_avalanche(name: str) -> Any:
    """A name from Avalanche's dynamic modules. Until someone imports them, no object is an instance of one."""
    return getattr(sys.modules.get("avalanche.models.dynamic_modules"), name, ())


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DataParallel, DistributedDataParallel and torch.compile."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model.get_submodule("_orig_mod")) if "_orig_mod" in model._modules else model


class TaskDescription:
    """What a dynamic module asks of an experience in order to grow."""

    def __init__(self, label: int, class_ids: list[int], experience: Any = None) -> None:
        self.task_label, self.task_labels, self.classes_in_this_experience = label, [label], class_ids
        stand_in = SimpleNamespace(dataset=SimpleNamespace(targets=class_ids, targets_task_labels=[label]))
        self._experience = stand_in if experience is None else experience

    def __getattr__(self, name: str) -> Any:
        return getattr(self._experience, name)


class Heads:
    def __init__(self, model: nn.Module) -> None:
        self.model = unwrapped(model)
        dynamic = {n: m for n, m in self.model.named_modules() if isinstance(m, from_avalanche("DynamicModule"))}
        multi, single = from_avalanche("MultiHeadClassifier"), from_avalanche("IncrementalClassifier")
        self.grows = bool(dynamic)
        self.multi_heads: list[Any] = [module for module in dynamic.values() if isinstance(module, multi)]
        self._prefixes = tuple(f"{n}.".lstrip(".") for n, m in dynamic.items() if isinstance(m, (multi, single)))
        # Every task's head goes by one name, with `*` for the task label.
        self.rename: Callable[[str], str] = partial(_common_name, self._prefixes) if self.multi_heads else str
        idle = [from_avalanche(name).adaptation for name in ("DynamicModule", "MultiTaskModule") if dynamic]
        self.as_built = [Structure(m) for m in dynamic.values() if getattr(type(m), "adaptation", None) not in idle]
        self.adapts = bool(self.as_built)  # A multi-task model may have nothing that grows.

    def in_head(self, name: str) -> bool:
        return name.startswith(self._prefixes)

    def tensors(self, task: int) -> NamedTensors:
        """The live model's, with no head but `task`'s."""
        with self._only(task) as tensors:
            return tensors

    def copy(self, task: int, values: Mapping[str, Tensor]) -> NamedTensors:
        """A private copy of the model, with no head but `task`'s."""
        with self._only(task) as tensors:
            return with_values(tensors, values)

    def outline(self, task: int) -> NamedTensors:
        """As `copy`, without values."""
        with self._only(task) as tensors:
            return without_values(tensors)

    def grown_copy(self, task: TaskDescription, device: torch.device, seed: int) -> nn.Module:
        """A copy with a head for a task that has not been learnt."""
        labels = [int(label) for head in self.multi_heads[:1] for label in head.classifiers]
        kept = task.task_label if task.task_label in labels or not labels else labels[0]
        model = self.copy(kept, {}).model
        if self.grows:
            grow(model, task, device, seed)
        return model

    def shrink(self) -> None:
        """Back to the heads that the model was built with."""
        for structure in self.as_built:
            structure.restore()

    @contextmanager
    def _only(self, task: int) -> Iterator[NamedTensors]:
        """Hide the other tasks' heads, so that nothing done inside grows with the number of tasks."""
        hidden = [(head, head.classifiers._modules, head._buffers) for head in self.multi_heads]
        try:
            for head, modules, buffers in hidden:
                vars(head.classifiers)["_modules"] = {key: modules[key] for key in [str(task)] if key in modules}
                vars(head)["_buffers"] = {key: buffers[key] for key in [f"active_units_T{task}"] if key in buffers}
            yield NamedTensors(self.model, self.rename)
        finally:
            for head, modules, buffers in hidden:
                vars(head.classifiers)["_modules"], vars(head)["_buffers"] = modules, buffers


def _common_name(prefixes: tuple[str, ...], name: str) -> str:
    if name.startswith(prefixes):
        return re.sub(r"((?:^|\.)(?:classifiers\.|active_units_T))-?\d+", r"\1*", name)
    return name


class _WithoutDraws(TorchFunctionMode):
    """Leaves new weights as zeros. Like any mode, it holds only in the thread that enters it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name.endswith(("uniform_", "normal_")):
            return (args[0] if args else kwargs["tensor"]).detach().zero_()
        if name in ("rand", "randn", "rand_like", "randn_like"):
            return (torch.zeros_like if name.endswith("like") else torch.zeros)(*args, **kwargs)
        return func(*args, **kwargs)


def grow(model: nn.Module, task: TaskDescription, device: torch.device, seed: int | None) -> None:
    """Grows a head that depends on the seed and the label alone, whether for training or for evaluation.

    With no seed only its shape counts, and the global generators are left alone: another thread may be training.
    """
    dynamic = [(m, m.training) for m in model.modules() if isinstance(m, from_avalanche("DynamicModule"))]
    for module, _ in dynamic:
        module.training = True  # In evaluation mode Avalanche would mask every class of a new head.
        for name, buffer in module._buffers.items():
            # Adaptation writes to them in place, which `Structure` could not undo.
            module._buffers[name] = None if buffer is None else buffer.clone()
    with _WithoutDraws() if seed is None else private_randomness(device, seed, "head", task.task_label):
        from_avalanche("avalanche_model_adaptation")(model, task)
    for module, training in dynamic:
        module.training = training
    model.to(device)


def class_names(model: nn.Module) -> list[str]:
    """What a Hugging Face model's config calls its outputs. Names such as LABEL_0 only say that it has none."""
    configs = (vars(module).get("config") for module in model.modules())
    named: Any = next(filter(None, (getattr(config, "id2label", None) for config in configs)), {})
    names = [str(named[column]) for column in sorted(named, key=int)]
    return [] if all(name == f"LABEL_{column}" for column, name in enumerate(names)) else names


def name_classes(model: nn.Module, classes: Sequence[object]) -> None:
    """A Hugging Face model computes its loss from its own record of the classes, and `save_pretrained` writes that."""
    names = dict(enumerate(map(str, classes)))
    configs: dict[int, Any] = {}
    for module in model.modules():
        if "num_labels" in vars(module):
            vars(module)["num_labels"] = len(classes)
        if hasattr(config := vars(module).get("config"), "id2label"):
            # On a copy, which a task that fails or is forgotten takes with it.
            vars(module)["config"] = named = configs.setdefault(id(config), copy.copy(config))
            vars(named).update(id2label=names, label2id={name: column for column, name in names.items()})
            if vars(named).get("problem_type"):  # It was guessed from the last task's labels.
                named.problem_type = None

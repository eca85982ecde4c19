"""Norm layers cannot be projected. So their gains are frozen, and their running statistics are measured again."""

import math

import torch
from torch import nn

from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.core.tree import Values
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.engine.trial import MAX_BATCH
from avalanche_ext.inspection.nests import Nest, row_count, take_rows
from avalanche_ext.inspection.roles import Role
from avalanche_ext.inspection.tensors import NamedTensors, owner
from avalanche_ext.methods.stil.detector import SimilarTasks
from avalanche_ext.store.encodings import Exact


class FrozenNorms(Part):
    """Norm layers learn on the first task only, as Appendix B says.

    In a stream without task labels, all experiences share one copy of the biases and the running statistics. So there
    those are frozen after the first experience too.
    """

    roles, treatment = (Role.NORM,), "frozen after the first task"

    def release(self) -> None:
        self._frozen: Values = {}

    def begin(self, task: CurrentTask) -> None:
        names = task.names(Role.NORM) if task.earlier else []
        if task.unlabelled:
            moving = {*task.matrices(Role.LAYER, Role.HEAD), *task.frozen}
            names = [name for name in task.tensors if name not in moving]
        self._frozen = {name: task.tensors[name].detach().clone() for name in names}

    def needs_our_loop(self, task: CurrentTask) -> str | None:
        return None

    def before_epoch(self, task: CurrentTask) -> None:
        for module in task.tensors.modules.values() if task.unlabelled else ():
            if getattr(module, "running_mean", None) is not None:
                module.eval()

    def constrain_step(self, task: CurrentTask) -> None:
        if self._frozen:
            task.tensors.assign(self._frozen)

    def finish(self, task: CurrentTask) -> None:
        task.tensors.assign(self._frozen)
        if task.unlabelled:
            task.tensors.model.train()

    def encode(self, task: CurrentTask) -> None:
        for name in task.names(Role.NORM):
            task.keep_shared(name, task.tensors[name])


class RefreshStatistics(Part):
    """Projection leaves a little of each old task's input unprotected. Later tasks learn in just those directions,
    which moves the mean and variance that the old task's norm layers see.
    """

    def __init__(self, detector: SimilarTasks) -> None:
        self.detector = detector

    def after_storing(self, task: CurrentTask) -> None:
        samples = self.detector.state["samples"]
        for old in task.earlier if _norms(task.tensors) else ():
            if old != task.label and old in samples:
                measured = _statistics(task, old, self.detector.kept(old))
                task.draft.revise(old, {name: Exact(value) for name, value in measured.items()})


def _norms(model: NamedTensors) -> dict[str, nn.modules.batchnorm._NormBase]:
    return {
        name: module
        for name, module in model.modules.items()
        if isinstance(module, nn.modules.batchnorm._NormBase) and module.track_running_stats
    }


def _statistics(task: CurrentTask, old: int, x: Nest) -> Values:
    """Measures them as training would, with dropout. Torch's `update_bn` would wipe a layer kept in evaluation mode."""
    trial, rows = task.trial(of=old), torch.arange(row_count(x))
    model, size = trial.tensors, min(MAX_BATCH, max(4, task.data.largest_batch(with_gradients=False)))
    even = [take_rows([x], part) for part in rows.tensor_split(math.ceil(len(rows) / size))]
    norms = _norms(model) if len(rows) > 1 else {}
    model.model.train()
    with private_randomness(task.store.device, "norms", old):
        for count, batch in enumerate(task.data.split([x], size) if task.data.fixed_size else even, start=1):
            for norm in norms.values():
                norm.momentum = 1 / count
            trial.run(batch)
    return {name: model[name] for name in model.buffers if owner(name) in norms and model[name].is_floating_point()}

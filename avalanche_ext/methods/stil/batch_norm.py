"""Norm layers cannot be projected. So their gains are frozen, and their running statistics are measured again."""

import math

import torch
from torch import Tensor, nn

from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.core.tree import Values
from avalanche_ext.engine.host import Batch
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.engine.trial import MAX_BATCH
from avalanche_ext.inspection.copies import TrainingOnly
from avalanche_ext.inspection.nests import Nest, map_tensors, row_count, take_rows, tensors_in
from avalanche_ext.inspection.roles import Role
from avalanche_ext.methods.statistics import SAMPLES, measure_statistics, running_statistics, trained_norms
from avalanche_ext.methods.stil.detector import SimilarTasks
from avalanche_ext.store.encodings import Exact

# There are fewer probes than samples, so that no sample can be solved for.
MAX_PROBES, SAMPLES_PER_PROBE = 100, 4
TINY = 1e-5  # as batch norm's own ε


class FrozenNorms(Part):
    """Norm layers learn on the first task only, as Appendix B says.

    A task that is trained further has one copy of its biases and running statistics for its old and its new data. So
    then those are frozen too. A stream without task labels is such a task. Under imitation, only the statistics are.
    """

    roles, treatment = (Role.NORM,), "frozen after the first task"
    takes_thawed_tensors = True

    def __init__(self) -> None:
        self._held: list[_HeldInEvaluation] = []

    def release(self) -> None:
        self._frozen: Values = {}
        self._let_norms_train()

    def begin(self, task: CurrentTask) -> None:
        names = task.names(Role.NORM) if task.earlier else []
        if task.returning:
            moving = {*task.matrices(Role.LAYER, Role.HEAD), *task.frozen}
            names = [name for name in task.tensors if name not in moving]
            norms = [
                layer for layer in task.tensors.modules.values() if getattr(layer, "running_mean", None) is not None
            ]
            self._held = list(map(_HeldInEvaluation, norms))
        self._frozen = {name: task.tensors[name].detach().clone() for name in names}

    def constrain_step(self, task: CurrentTask) -> None:
        if self._frozen and not task.imitates:
            task.tensors.assign(self._frozen)

    def finish(self, task: CurrentTask) -> None:
        self.constrain_step(task)
        self._let_norms_train()

    def encode(self, task: CurrentTask) -> None:
        for name in task.names(Role.NORM):
            task.keep_shared(name, task.tensors[name])

    def _let_norms_train(self) -> None:
        while self._held:
            self._held.pop().release()


class _HeldInEvaluation(TrainingOnly):
    """Stands in for a layer's `train`, since any loop may call that at any time."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer, self._wanted = layer, layer.training
        vars(layer).update(training=False, train=self._train)

    def _train(self, mode: bool = True) -> nn.Module:
        self._wanted = mode
        return self._layer

    def release(self) -> None:
        del vars(self._layer)["train"]
        self._layer.train(self._wanted)


class RefreshStatistics(Part):
    """Projection leaves a little of each old task's input unprotected. Later tasks learn in just those directions,
    which moves the mean and variance that the old task's norm layers see.

    A few inputs of the old task are run before and after each task, and its statistics move as theirs do. They are the
    samples that `detector` keeps anyway, or else `state["probes"][task]`, which are no samples.
    """

    def __init__(self, detector: SimilarTasks | None = None) -> None:
        self.detector = detector

    def release(self) -> None:
        self._before: dict[int, Values] = {}

    def begin(self, task: CurrentTask) -> None:
        others = [old for old in task.earlier if old != task.label] if running_statistics(task.tensors) else []
        self._before = {old: self._measure(task, old) for old in others}

    def after_storing(self, task: CurrentTask) -> None:
        for old, before in self._before.items():
            stored, after = task.store.tasks[old], self._measure(task, old) if before else {}
            moved = {name: _moved(name, task.store.value(stored[name]), before[name], after[name]) for name in after}
            if moved:
                task.draft.revise(old, {name: Exact(value) for name, value in moved.items()})
        if self._inputs(task.label) is None and trained_norms(task.tensors, task.initial):
            with private_randomness(task.store.device, "probes", task.label):
                if (probes := _probes(task.data.sample(SAMPLES)[0])) is not None:
                    self.state.setdefault("probes", {})[task.label] = probes

    def forget(self, task: int) -> None:
        self.state.get("probes", {}).pop(task, None)

    def _inputs(self, task: int) -> Nest:
        if self.detector is not None and task in self.detector.state["samples"]:
            return self.detector.kept(task)
        return self.state.get("probes", {}).get(task)

    def _measure(self, task: CurrentTask, old: int) -> Values:
        if (x := self._inputs(old)) is None or row_count(x) < 2:
            return {}
        trial = task.trial(of=old)
        norms = trained_norms(trial.tensors, task.initial)
        with private_randomness(task.store.device, "norms", old):  # Dropout draws the same before and after.
            return measure_statistics(trial, norms, _even_batches(task, x) if norms else ())


def _moved(name: str, stored: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """A variance moves by a factor, so it stays positive. A model may make nothing finite of a probe."""
    moved = stored + (after - before) if name.endswith("mean") else stored * ((after + TINY) / (before + TINY))
    return moved.where(moved.isfinite(), stored)


def _probes(x: Nest) -> Nest:
    """Gaussian noise with the mean and the covariance of `x`. There is none for token ids, which cannot be mixed."""
    samples, tensors = row_count(x), list(tensors_in(x))
    count = min(MAX_PROBES, samples // SAMPLES_PER_PROBE)
    if count < 2 or not all(tensor.is_floating_point() and tensor.shape[:1] == (samples,) for tensor in tensors):
        return None
    weights = torch.randn(count, samples) / math.sqrt(samples)
    weights -= weights.mean(0)  # The probes' mean is then exact.
    weights += 1 / samples - weights.mean(1, keepdim=True)
    return map_tensors(x, lambda tensor: torch.tensordot(weights.to(tensor), tensor, dims=1))


def _even_batches(task: CurrentTask, x: Nest) -> list[Batch]:
    size = min(MAX_BATCH, max(4, task.data.largest_batch(with_gradients=False)))
    if task.data.fixed_size:
        return task.data.split([x], size)
    return [take_rows([x], rows) for rows in torch.arange(row_count(x)).tensor_split(math.ceil(row_count(x) / size))]

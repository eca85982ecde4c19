"""Batch norm's running statistics, measured again where they no longer fit the weights.

Training keeps a moving average over the last batches, which lags behind the weights. A projection, a mask or rounding
then moves them once more. On inputs with a large mean, that alone can cost a task most of its accuracy.
"""

from collections.abc import Collection, Iterable, Mapping

from torch import Tensor, nn

from avalanche_ext.core.batched import equal_names
from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.core.tree import Values
from avalanche_ext.engine.host import Batch
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.engine.trial import MAX_BATCH, Trial
from avalanche_ext.inspection.nests import row_count
from avalanche_ext.inspection.tensors import NamedTensors, owner

SAMPLES = 1000


def running_statistics(model: NamedTensors) -> Values:
    return {
        name: model[name]
        for name, (module, attribute) in model.buffers.items()
        if isinstance(module, nn.modules.batchnorm._NormBase) and attribute in ("running_mean", "running_var")
    }


def trained_norms(model: NamedTensors, before: Mapping[str, Tensor]) -> set[str]:
    """The layers whose statistics have moved. The user keeps the others in evaluation mode, so we leave them alone."""
    statistics = running_statistics(model)
    return set(map(owner, statistics.keys() - equal_names(statistics, before)))


def measure_statistics(trial: Trial, norms: Collection[str], batches: Iterable[Batch]) -> Values:
    """The statistics of the layers `norms`, as training would find them if the weights stood still: with dropout."""
    model, seen = trial.tensors, 0
    model.model.train()
    for name in running_statistics(model):
        model.modules[owner(name)].train(owner(name) in norms)
    for batch in batches:
        seen += row_count(batch)
        for name in norms:
            vars(model.modules[name])["momentum"] = row_count(batch) / seen
        trial.run(batch)
    return {name: value for name, value in running_statistics(model).items() if owner(name) in norms}


class FitStatistics(Part):
    """Fits a task's statistics to its final weights. If parts before it have `rounded` those, the stored ones count."""

    def __init__(self, rounded: bool = False) -> None:
        self.rounded = rounded

    def begin(self, task: CurrentTask) -> None:
        self._at_start = {name: value.clone() for name, value in running_statistics(task.tensors).items()}

    def encode(self, task: CurrentTask) -> None:
        # Weights that were loaded, and not trained, came with statistics from more data than we may have.
        if task.step and (norms := trained_norms(task.tensors, self._at_start)):
            trial = task.trial(task.draft.encoded(task.tensors).values(task.label) if self.rounded else None)
            with private_randomness(task.store.device, "norms", task.label):
                task.tensors.assign(measure_statistics(trial, norms, task.data.batches(SAMPLES, MAX_BATCH)))

    def release(self) -> None:
        self._at_start = {}

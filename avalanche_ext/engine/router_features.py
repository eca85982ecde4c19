"""Which features the router may read. Each kind is fixed on the first task. routing.py chooses between two kinds."""

from functools import partial

import torch
from torch import Tensor, nn

from avalanche_ext.core import features
from avalanche_ext.core.batched import equal_names
from avalanche_ext.core.tree import Values
from avalanche_ext.engine.host import Batch
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.inspection.capture import embeddings
from avalanche_ext.inspection.roles import Role
from avalanche_ext.inspection.tensors import owner
from avalanche_ext.serving.router import Features

FITTING_SAMPLES, BATCH = 1000, 256
OUTLIER_DISTANCE = 100  # times the median distance from the centre
MAX_UNIT_RATIO, MIN_DIFFERING_ROWS = 6, 5  # The ratio is of the largest unit to the lowest decile.


def candidate_features(task: CurrentTask, size: int) -> list[Features]:
    """Features of the kind that the model's first layer computes or, failing that, the first task's network's.

    A pretrained model gives a second candidate, its features as it came. So do inputs in very different units.
    """
    batch, layers = task.data.sample(FITTING_SAMPLES), task.layers()
    x, first = batch[0], task.tensors.modules[layers[0]] if layers else None
    if isinstance(x, Tensor) and x.is_floating_point() and not task.pretrained:
        if isinstance(first, nn.Conv2d) and x.dim() == 4 and min(x.shape[2:]) >= 2 * features.PATCH:
            filters = features.fit_filters(x[_typical(x.flatten(1))], max(1, size // features.PATCH_FEATURES))
            return [Features(kind="patches", size=size, filters=filters)]
        if first is None or (isinstance(first, nn.Linear) and first.in_features == x[0].numel()):
            return _of_inputs(features.flattened(x), size)
    adapted, initial = task.without_head(task.store.values(task.label)), task.without_head(task.initial)
    changed = {name: value for name, value in initial.items() if value is not adapted.get(name)}
    has_two = task.pretrained and len(equal_names(changed, adapted)) < len(changed)
    return [_of_network(task, values, batch, size) for values in ([adapted, initial] if has_two else [adapted])]


def _of_inputs(rows: Tensor, size: int) -> list[Features]:
    """Large columns may only be in another unit, and drown the others. Or they may tell the most, as after a PCA. So
    if the units differ widely, the columns are tried both in one unit and as they are.
    """
    how, units = Features(kind="inputs", size=size), _units(rows)
    as_they_are = _scaled(how, [rows])
    if units.max() <= MAX_UNIT_RATIO * units.sort().values[len(units) // 10]:
        return [as_they_are]
    evened = _scaled(how, [rows / units])
    return [evened | {"centre": evened["centre"] * units, "scale": evened["scale"] * units}, as_they_are]


def _units(rows: Tensor) -> Tensor:
    """How far each column lies from its median where it differs. A deviation would magnify rare pixels and words."""
    offsets = (rows - _median(rows)).abs().nan_to_num(0, 0).sort(0).values
    offsets = offsets[: len(rows) - len(rows) // 100]  # The largest may be corrupt.
    counts = (offsets != 0).sum(0)
    units, is_known = offsets.norm(dim=0) / counts.clamp(min=1).sqrt(), counts >= MIN_DIFFERING_ROWS
    if not bool(is_known.any()):
        return torch.ones_like(units)
    return units.where(is_known, units.maximum(_median(units[is_known])))


def _median(rows: Tensor) -> Tensor:
    return rows.sort(0).values[(len(rows) - 1) // 2]  # A GPU's own median is not deterministic.


def _of_network(task: CurrentTask, values: Values, batch: Batch, size: int) -> Features:
    """What the last layer norm gives, and what the head receives."""
    layers, trial = task.layers(), task.trial(values)
    norms = [name for name in task.call_order if isinstance(task.tensors.modules.get(name), nn.LayerNorm)]
    heads = [name for name in layers if name in map(owner, task.names(Role.HEAD))]
    read = [*norms[-1:], *(heads or layers[-1:])[:1]]
    parts = [embeddings(trial.tensors, read, b[0], partial(trial.run, b[:1])) for b in task.data.split(batch, BATCH)]
    how = Features(kind="network", size=size, layers=read, values=values)
    return _scaled(how, [torch.cat(part) for part in zip(*parts, strict=True)])


def _typical(rows: Tensor) -> Tensor:
    """False for rows so far from the rest that they alone would decide the centre and the scale of all features."""
    distances = (rows - _median(rows)).norm(dim=1)
    usual = distances[distances > 0].median() if bool((distances > 0).any()) else 0
    return distances <= OUTLIER_DISTANCE * usual


def _scaled(how: Features, parts: list[Tensor]) -> Features:
    """Each part is centred, and gets rows of length one."""
    typical = torch.stack(list(map(_typical, parts))).all(0)
    parts = [part[typical] for part in parts]
    lengths = [(part - part.mean(0)).norm(dim=1).mean() for part in parts]
    scales = [length.where(length > 0, 1).expand(part.shape[1]) for part, length in zip(parts, lengths, strict=True)]
    return how | {"centre": torch.cat(parts, 1).mean(0), "scale": torch.cat(scales)}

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
PIXELS_A_SIDE = 2 * features.PATCH  # The least that patches need. As many show a channel's unit.
OUTLIER_DISTANCE = 100  # times the median distance from the centre
MAX_UNIT_RATIO, MIN_DIFFERING_ROWS = 6, 5  # The ratio is of a unit to those of the smaller columns.


def candidate_features(task: CurrentTask, size: int) -> list[Features]:
    """Features of the kind that the model's first layer computes or, failing that, the first task's network's.

    A pretrained model gives a second candidate, its features as it came. So do inputs in very different units.
    """
    batch, layers = task.data.sample(FITTING_SAMPLES), task.layers()
    x, first = batch[0], task.tensors.modules[layers[0]] if layers else None
    if isinstance(x, Tensor) and x.is_floating_point() and not task.pretrained:
        if isinstance(first, nn.Conv2d) and x.dim() == 4 and min(x.shape[2:]) >= PIXELS_A_SIDE:
            return [_of_patches(x, units, size) for units in _units_to_try(_some_pixels(x))]
        if first is None or (isinstance(first, nn.Linear) and first.in_features == x[0].numel()):
            rows = features.flattened(x)
            return [_scaled(Features(kind="inputs", size=size), [rows], [units]) for units in _units_to_try(rows)]
    adapted, initial = task.without_head(task.store.values(task.label)), task.without_head(task.initial)
    changed = {name: value for name, value in initial.items() if value is not adapted.get(name)}
    has_two = task.pretrained and len(equal_names(changed, adapted)) < len(changed)
    return [_of_network(task, values, batch, size) for values in ([adapted, initial] if has_two else [adapted])]


def _units_to_try(rows: Tensor) -> list[Tensor]:
    """What to divide the columns by. Large ones may only be in another unit, and drown the others. Or they may tell the
    most, as after a PCA. So if the units differ widely, the columns are tried both in one unit and as they are.
    """
    units = _units(rows)
    is_even = units.max() <= MAX_UNIT_RATIO * units.sort().values[len(units) // 10]
    return [torch.ones_like(units)] if is_even else [units, torch.ones_like(units)]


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


def _some_pixels(images: Tensor) -> Tensor:
    """As rows, with a column for each channel."""
    down, across = (side // PIXELS_A_SIDE for side in images.shape[2:])
    return images[:, :, ::down, ::across].movedim(1, -1).flatten(0, 2).float()


def _of_patches(images: Tensor, units: Tensor, size: int) -> Features:
    """The channels' `units` go into the centre and the whitening, so the features read images as they come."""
    images, count = images / units[:, None, None], max(1, size // features.PATCH_FEATURES)
    centre, whitening, filters = features.fit_filters(images[_typical(images.flatten(1))], count)
    units = units.repeat_interleave(features.PATCH**2)
    return Features(kind="patches", size=size, filters=[centre * units, whitening / units[:, None], filters])


def _of_network(task: CurrentTask, values: Values, batch: Batch, size: int) -> Features:
    """What the last layer norm gives, and what the head receives."""
    layers, trial = task.layers(), task.trial(values)
    norms = [name for name in task.call_order if isinstance(task.tensors.modules.get(name), nn.LayerNorm)]
    heads = [name for name in layers if name in map(owner, task.names(Role.HEAD))]
    read = [*norms[-1:], *(heads or layers[-1:])[:1]]
    seen = [embeddings(trial.tensors, read, b[0], partial(trial.run, b[:1])) for b in task.data.split(batch, BATCH)]
    parts = [torch.cat(part) for part in zip(*seen, strict=True)]
    return _scaled(Features(kind="network", size=size, layers=read, values=values), parts, list(map(_excess, parts)))


def _excess(rows: Tensor) -> Tensor:
    """A network's features share a unit, but its head may read raw columns beside them. This brings those down."""
    units = _units(rows)
    excess = units / units.sort().values[len(units) // 4]
    return excess.where(excess > MAX_UNIT_RATIO, 1)


def _typical(rows: Tensor) -> Tensor:
    """False for rows so far from the rest that they alone would decide the centre and the scale of all features."""
    distances = (rows - _median(rows)).norm(dim=1)
    usual = _median(distances[distances > 0]) if bool((distances > 0).any()) else 0
    return distances <= OUTLIER_DISTANCE * usual


def _scaled(how: Features, parts: list[Tensor], units: list[Tensor]) -> Features:
    """Each part is divided by its `units` and centred, and gets rows of length one."""
    parts = list(map(torch.div, parts, units))
    typical = torch.stack(list(map(_typical, parts))).all(0)
    parts = [part[typical] for part in parts]
    lengths = [(part - part.mean(0)).norm(dim=1).mean() for part in parts]
    scales = [length.where(length > 0, 1).expand(part.shape[1]) for part, length in zip(parts, lengths, strict=True)]
    centre, scale = torch.cat(parts, 1).mean(0), torch.cat(scales)
    return how | {"centre": centre * torch.cat(units), "scale": scale * torch.cat(units)}

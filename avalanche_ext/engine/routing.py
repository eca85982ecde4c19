"""The part that `infer_task` adds to any method: it teaches the router each finished task."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from avalanche_ext.core import discriminant, features
from avalanche_ext.datasets.experiences import classes_of
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.inspection.capture import embeddings
from avalanche_ext.inspection.nests import row_count
from avalanche_ext.inspection.roles import Role
from avalanche_ext.inspection.tensors import owner
from avalanche_ext.serving.router import Columns, Features, Router

MAX_SAMPLES = 15_000
FITTING_SAMPLES = 1000
BATCH, BLOCK = 256, 1024
OUTLIER_DISTANCE = 100  # times the median distance from the centre


class FitRouter(Part):
    """Keeps sums over features, and no sample: each class's mean, and one scatter around those means."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.state = {"means": {}}

    def after_storing(self, task: CurrentTask) -> None:
        state, before = self.state, task.draft.finished.router
        how = before.features if before else _choose_features(task, self.size)
        task.draft.keep_router(Router(how, {}))
        classes, state["means"][task.label], scatter, counts = discriminant.summarise(_blocks(task))
        state["scatter"], state["rows"] = state.get("scatter", 0) + scatter, state.get("rows", 0) + sum(counts)
        state.setdefault("counts", {})[task.label], means = counts, state["means"]
        usual = state["rows"] / sum(map(len, means.values()))  # for the tasks of a file that has no counts
        counts = [count for other in means for count in state["counts"].get(other, [usual] * len(means[other]))]
        weights, biases = discriminant.solve(state["scatter"], state["rows"], torch.cat(list(means.values())), counts)
        known = {other: (c["classes"], c["outputs"]) for other, c in before.columns.items()} if before else {}
        known[task.label] = classes, _class_scores(task)
        sizes = list(map(len, means.values()))
        columns = {
            other: Columns(classes=known[other][0], weights=w.clone(), biases=b.clone(), outputs=known[other][1])
            for other, w, b in zip(means, weights.split(sizes), biases.split(sizes), strict=True)
        }
        task.draft.keep_router(Router(how, columns))

    def forget(self, task: int) -> None:
        self.state["means"].pop(task, None)
        self.state.get("counts", {}).pop(task, None)


def _blocks(task: CurrentTask) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields features and their classes. Where the targets are no classes, the whole task counts as one class."""
    dataset, targets, pending = task.data.dataset, task.passes.targets, []
    order = torch.randperm(len(dataset))
    if len(order) > MAX_SAMPLES and targets.are_classes(y := classes_of(dataset)) and len(y) == len(order):
        order = _rare_classes_first(y, order)
    for x, y, *_ in task.data.batches_of(order[:MAX_SAMPLES], BATCH):
        rows = task.draft.finished.features(x)
        y = y if targets.are_classes(y) else rows.new_zeros(row_count(x), dtype=torch.long)
        counted = targets.counted(y) & rows.isfinite().all(1)
        pending.append((rows[counted], y[counted]))
        if sum(len(rows) for rows, _ in pending) >= BLOCK:
            yield torch.cat([rows for rows, _ in pending]), torch.cat([y for _, y in pending])
            pending = []
    if pending:
        yield torch.cat([rows for rows, _ in pending]), torch.cat([y for _, y in pending])


def _rare_classes_first(y: Tensor, order: Tensor) -> Tensor:
    """Every class's first sample, then every class's second, and so on."""
    order = order[y[order].argsort(stable=True)]
    turn = torch.cat([torch.arange(count) for count in y.unique(return_counts=True)[1].tolist()])
    return order[turn.argsort(stable=True)]


def _class_scores(task: CurrentTask) -> int:
    logits = task.trial().class_scores(task.passes.example)
    classes = task.draft.finished.outlines[task.label].classes
    return 0 if logits is None else len(classes or logits.T)


def _choose_features(task: CurrentTask, size: int) -> Features:
    """Features of the kind that the model's first layer computes or, failing that, the model's own."""
    batch, layers = task.data.sample(FITTING_SAMPLES), task.layers()
    x, modules = batch[0], task.tensors.modules
    first = modules[layers[0]] if layers else None
    if isinstance(x, Tensor) and x.is_floating_point() and not task.pretrained:
        if isinstance(first, nn.Conv2d) and x.dim() == 4 and min(x.shape[2:]) >= 2 * features.PATCH:
            filters = features.fit_filters(x[_typical(x.flatten(1))], max(1, size // features.PATCH_FEATURES))
            return Features(kind="patches", size=size, filters=filters)
        if first is None or (isinstance(first, nn.Linear) and first.in_features == x[0].numel()):
            return _scaled(Features(kind="inputs", size=size), [features.flattened(x)])
    values = task.without_head(task.initial if task.pretrained else task.store.values(task.label))
    norms = [name for name in task.call_order if isinstance(modules.get(name), nn.LayerNorm)]
    heads = [name for name in layers if name in map(owner, task.names(Role.HEAD))]
    read = [*norms[-1:], *(heads or layers[-1:])[:1]]
    trial = task.trial(values)
    parts = [embeddings(trial.tensors, read, b[0], partial(trial.run, b[:1])) for b in task.data.split(batch, BATCH)]
    how = Features(kind="network", size=size, layers=read, values=values)
    return _scaled(how, [torch.cat(part) for part in zip(*parts, strict=True)])


def _typical(rows: Tensor) -> Tensor:
    """False for rows so far from the rest that they alone would decide the centre and the scale of all features."""
    distances = (rows - rows.sort(0).values[(len(rows) - 1) // 2]).norm(dim=1)  # A GPU's median is not deterministic.
    usual = distances[distances > 0].median() if bool((distances > 0).any()) else 0
    return distances <= OUTLIER_DISTANCE * usual


def _scaled(how: Features, parts: list[Tensor]) -> Features:
    """Each part is centred, and gets rows of length one."""
    typical = torch.stack(list(map(_typical, parts))).all(0)
    parts = [part[typical] for part in parts]
    lengths = [(part - part.mean(0)).norm(dim=1).mean() for part in parts]
    scales = [length.where(length > 0, 1).expand(part.shape[1]) for part, length in zip(parts, lengths, strict=True)]
    return how | {"centre": torch.cat(parts, 1).mean(0), "scale": torch.cat(scales)}

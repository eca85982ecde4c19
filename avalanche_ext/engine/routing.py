"""The part that `infer_task` adds to any method: it teaches the router each finished task."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from avalanche_ext.core import discriminant
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.router_features import candidate_features
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.inspection.nests import row_count
from avalanche_ext.serving.router import Columns, Features, Router

MAX_SAMPLES = 15_000
BATCH, BLOCK = 256, 1024
# A pretrained model's own features compete with the adapted ones until this many samples, or tasks, have judged them.
JUDGING_SAMPLES, JUDGING_TASKS = 100, 5

Sums = dict[str, Any]  # "means" and "counts" by task, and the "scatter" of all "rows" around their classes' means


class FitRouter(Part):
    """Keeps sums over features, and no sample: each class's mean, and one scatter around those means.

    While two kinds of features compete, `state["rival"]` holds the sums of the kind that is not in use.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.state = {"means": {}}

    def after_storing(self, task: CurrentTask) -> None:
        before, order = task.draft.finished.router, task.data.rare_classes_first(MAX_SAMPLES)
        how, *rivals = [before.features] if before else candidate_features(task, self.size)
        for features in rivals:
            self.state["rival"] = {"features": features, "sums": {"means": {}}, "lead": 0.0, "judged": 0}
        classes, ranks = _add(task, how, order, self.state)
        if "rival" in self.state:
            how = self._after_contest(task, how, order, ranks)
        known = {other: (c["classes"], c["outputs"]) for other, c in before.columns.items()} if before else {}
        known[task.label] = classes, _class_scores(task)
        columns = {
            other: Columns(classes=known[other][0], weights=weights, biases=biases, outputs=known[other][1])
            for other, (weights, biases) in _solved(self.state).items()
        }
        task.draft.keep_router(Router(how, columns))

    def _after_contest(self, task: CurrentTask, how: Features, order: Tensor, ranks: Tensor) -> Features:
        """The features to go on with. The first task cannot judge, because the adapted ones were fitted to it."""
        rival = self.state["rival"]
        _, rivals_ranks = _add(task, rival["features"], order, rival["sums"])
        if len(self.state["means"]) > 1:
            rival["lead"] += float(rivals_ranks.reciprocal().sum() - ranks.reciprocal().sum())
            rival["judged"] += len(ranks)
        if rival["judged"] < JUDGING_SAMPLES and len(self.state["means"]) < JUDGING_TASKS:
            return how
        del self.state["rival"]
        if rival["lead"] <= 0:
            return how
        self.state = rival["sums"]
        return rival["features"]

    def forget(self, task: int) -> None:
        for sums in (self.state, self.state.get("rival", {}).get("sums", {})):
            sums.get("means", {}).pop(task, None)
            sums.get("counts", {}).pop(task, None)


def _add(task: CurrentTask, how: Features, order: Tensor, sums: Sums) -> tuple[list[int], Tensor]:
    """Adds the task to `sums`. Returns its classes, and the rank that some of its samples give their own class."""
    some: list[tuple[Tensor, Tensor]] = []

    def blocks() -> Iterator[tuple[Tensor, Tensor]]:
        for block in _blocks(task, how, order):
            some[:] = some or [block]
            yield block

    classes, means, scatter, counts = discriminant.summarise(blocks())
    others = [kept for other, kept in sums["means"].items() if other != task.label]
    sums["means"][task.label], sums.setdefault("counts", {})[task.label] = means, counts
    sums["scatter"], sums["rows"] = sums.get("scatter", 0) + scatter, sums.get("rows", 0) + sum(counts)
    rows, y = some[0]
    places = torch.searchsorted(y.new_tensor(classes), y)
    return classes, discriminant.left_out_ranks(rows, places, torch.cat([means, *others]), counts)


def _solved(sums: Sums) -> dict[int, tuple[Tensor, Tensor]]:
    """By task, the discriminant's weights and biases."""
    means = sums["means"]
    sizes = list(map(len, means.values()))
    usual = sums["rows"] / sum(sizes)  # for the tasks of a file that has no counts
    counts = [count for task in means for count in sums["counts"].get(task, [usual] * len(means[task]))]
    weights, biases = discriminant.solve(sums["scatter"], sums["rows"], torch.cat(list(means.values())), counts)
    parts = zip(means, weights.split(sizes), biases.split(sizes), strict=True)
    return {task: (own_weights.clone(), own_biases.clone()) for task, own_weights, own_biases in parts}


def _blocks(task: CurrentTask, how: Features, order: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields features and their classes. Where the targets are no classes, the whole task counts as one class."""
    targets, pending = task.passes.targets, []
    finished = replace(task.draft.finished, router=Router(how, {}))
    for x, y, *_ in task.data.batches_of(order, BATCH):
        rows = finished.features(x)
        y = y if targets.are_classes(y) else rows.new_zeros(row_count(x), dtype=torch.long)
        counted = targets.counted(y) & rows.isfinite().all(1)
        pending.append((rows[counted], y[counted]))
        if sum(len(rows) for rows, _ in pending) >= BLOCK:
            yield torch.cat([rows for rows, _ in pending]), torch.cat([y for _, y in pending])
            pending = []
    if pending:
        yield torch.cat([rows for rows, _ in pending]), torch.cat([y for _, y in pending])


def _class_scores(task: CurrentTask) -> int:
    logits = task.trial().class_scores(task.passes.example)
    classes = task.draft.finished.outlines[task.label].classes
    return 0 if logits is None else len(classes or logits.T)

"""The part that `infer_task` adds to any method: it teaches the router each finished task.

The training data decides four things:

- Which features to read. Where router_features.py has two candidates, such as a pretrained model's adapted features and
  its original ones, the router starts with the first, and keeps sums of the second beside them. It tries both on the
  next tasks' samples, and keeps the kind that ranks their true classes higher.
- Which samples belong together (core/class_pools.py). Tasks pool a class if its means in them differ by no more than
  chance explains, and share its probability by their sample counts. After `forget`, the pools stay as they were until
  the next task is learnt.
- How much to shrink (core/discriminant.py). With few samples, or classes of uneven size, the covariance is pulled
  further towards a multiple of the identity, and a small class's mean towards the overall mean.
- How far to trust the networks (`_columns`, and serving/router.py). A task becomes more likely if its network is as
  confident as it was on its training samples. Among a task's classes the network and the router both vote, and the one
  that made fewer training errors counts for more. With one sample a class, the networks are not used.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avalanche_ext.core import discriminant
from avalanche_ext.core.class_pools import pooled
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.router_features import candidate_features
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.inspection.classes import TargetForm
from avalanche_ext.inspection.nests import logits_of, row_count
from avalanche_ext.serving.router import LOGIT_SCALE, Columns, Features, Router

MAX_SAMPLES = 15_000
BATCH, BLOCK = 256, 1024
# Two kinds of features compete until this many samples, or tasks, have judged them.
JUDGING_SAMPLES, JUDGING_TASKS = 100, 5
WEIGHING_SAMPLES = 1024
NETWORK_TRUST = 2
VOTE, PRETRAINED_VOTE = 2, 12  # Training errors understate what a network adds to the pretrained model that it adapts.
ERROR_FLOOR = 0.005  # Smaller error rates on training samples do not show who is better.
MIN_MARGIN = 1.0  # A network that is less sure than this has hardly been trained, and must not be scaled up.

Sums = dict[str, Any]  # "means" and "counts" by task, and the "scatter" of all "rows" around their classes' means


class _Added(NamedTuple):
    """A task whose features have been added to the sums, and the first block of its samples."""

    how: Features
    classes: list[int]
    rows: Tensor
    places: Tensor  # of the rows' classes among `classes`


class FitRouter(Part):
    """Keeps sums over features, and no sample: each class's mean, and one scatter around those means.

    While two kinds of features compete, `state["rival"]` holds the sums of the kind that is not in use.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.state = {"means": {}}

    def after_storing(self, task: CurrentTask) -> None:
        if not task.is_routed:
            return
        before, order = task.draft.finished.router, task.data.rare_classes_first(MAX_SAMPLES)
        how, *rivals = [before.features] if before else candidate_features(task, self.size)
        for features in rivals:
            self.state["rival"] = {"features": features, "sums": {"means": {}}, "lead": 0.0, "judged": 0}
        added = _add(task, how, order, self.state)
        if "rival" in self.state:
            added = self._after_contest(task, order, added)
        earlier = before.columns if before else {}
        classes = {other: own["classes"] for other, own in earlier.items()}
        solved = _solved(self.state, classes | {task.label: added.classes} if _has_classes(task) else None)
        known = {**earlier, task.label: _columns(task, order, added, *solved[task.label])}
        columns: dict[int, Columns] = {
            other: {**known[other], "weights": weights, "biases": biases} for other, (weights, biases) in solved.items()
        }
        task.draft.keep_router(Router(added.how, columns))

    def _after_contest(self, task: CurrentTask, order: Tensor, added: _Added) -> _Added:
        """Returns the kind to go on with. The first task cannot judge, because adapted features were fitted to it."""
        rival = self.state["rival"]
        rivals = _add(task, rival["features"], order, rival["sums"])
        if len(self.state["means"]) > 1:
            theirs, ours = _ranks(task.label, rivals, rival["sums"]), _ranks(task.label, added, self.state)
            rival["lead"] += float(theirs.reciprocal().sum() - ours.reciprocal().sum())
            rival["judged"] += len(ours)
        if rival["judged"] < JUDGING_SAMPLES and len(self.state["means"]) < JUDGING_TASKS:
            return added
        del self.state["rival"]
        if rival["lead"] <= 0:
            return added
        self.state = rival["sums"]
        return rivals

    def forget(self, task: int) -> None:
        for sums in (self.state, self.state.get("rival", {}).get("sums", {})):
            sums.get("means", {}).pop(task, None)
            sums.get("counts", {}).pop(task, None)


def _add(task: CurrentTask, how: Features, order: Tensor, sums: Sums) -> _Added:
    some: list[tuple[Tensor, Tensor]] = []

    def blocks() -> Iterator[tuple[Tensor, Tensor]]:
        for block in _blocks(task, how, order):
            some[:] = some or [block]
            yield block

    classes, means, scatter, counts = discriminant.summarise(blocks())
    sums["means"][task.label], sums.setdefault("counts", {})[task.label] = means, counts
    sums["scatter"], sums["rows"] = sums.get("scatter", 0) + scatter, sums.get("rows", 0) + sum(counts)
    rows, y = some[0]
    return _Added(how, classes, rows, torch.searchsorted(y.new_tensor(classes), y))


def _ranks(label: int, added: _Added, sums: Sums) -> Tensor:
    """The rank that each of a task's rows gives its own class, among the classes of all tasks."""
    means = [sums["means"][label], *(kept for other, kept in sums["means"].items() if other != label)]
    return discriminant.left_out_ranks(added.rows, added.places, torch.cat(means), sums["counts"][label])


def _has_classes(task: CurrentTask) -> bool:
    return task.classes.form != TargetForm.OTHER


def _solved(sums: Sums, classes: dict[int, list[int]] | None) -> dict[int, tuple[Tensor, Tensor]]:
    """By task, the discriminant's weights and biases. Tasks that hold samples of one and the same class pool them, and
    share its probability by their counts.
    """
    means = sums["means"]
    sizes = list(map(len, means.values()))
    usual = sums["rows"] / sum(sizes)  # for the tasks of a file that has no counts
    counts = [count for task in means for count in sums["counts"].get(task, [usual] * len(means[task]))]
    every = torch.cat(list(means.values()))
    keys = [(task, label) for task in means for label in classes[task]] if classes else []
    pools = pooled(sums["scatter"], sums["rows"], every, counts, keys)
    weights, biases = discriminant.solve(sums["scatter"], sums["rows"], pools.means, pools.counts)
    weights, biases = weights[pools.places], biases[pools.places] + pools.shares.log() / LOGIT_SCALE
    parts = zip(means, weights.split(sizes), biases.split(sizes), strict=True)
    return {task: (own_weights.clone(), own_biases.clone()) for task, own_weights, own_biases in parts}


def _blocks(task: CurrentTask, how: Features, order: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields features and their classes. Where the targets are no classes, the whole task counts as one class."""
    targets, has_classes, pending = task.passes.targets, _has_classes(task), []
    finished = replace(task.draft.finished, router=Router(how, {}))
    for x, y, *_ in task.data.batches_of(order, BATCH):
        rows = finished.features(x)
        y = task.classes.ids(y) if has_classes else rows.new_zeros(row_count(x), dtype=torch.long)
        counted = targets.counted(y) & rows.isfinite().all(1)
        pending.append((rows[counted], y[counted]))
        if sum(len(rows) for rows, _ in pending) >= BLOCK:
            yield torch.cat([rows for rows, _ in pending]), torch.cat([y for _, y in pending])
            pending = []
    if pending:
        yield torch.cat([rows for rows, _ in pending]), torch.cat([y for _, y in pending])


def _columns(task: CurrentTask, order: Tensor, added: _Added, weights: Tensor, biases: Tensor) -> Columns:
    """The task's network is trusted less with fewer samples, and not at all with one a class. Among its own classes,
    its vote is the larger the fewer errors it makes than the router.
    """
    trial, classes = task.trial(), added.classes
    shape = logits_of(trial.outputs(task.passes.example)).shape if _has_classes(task) else ()
    outputs = (len(task.classes.labels) or shape[1]) if len(shape) == 2 and shape[1] > 1 else 0
    columns = Columns(classes=classes, weights=weights, biases=biases, outputs=outputs)
    if not outputs:
        return columns
    batches = task.data.batches_of(order[:WEIGHING_SAMPLES], BATCH)
    pairs = [(logits_of(trial.run(batch))[:, classes].float(), task.classes.ids(batch[1])) for batch in batches]
    logits, y = map(torch.cat, zip(*pairs, strict=True))
    counted = task.passes.targets.counted(y) & logits.isfinite().all(1)
    logits, y = logits[counted], y[counted]
    errors = [
        (added.rows @ weights.T + biases).argmax(1) != added.places,
        y.new_tensor(classes)[logits.argmax(1)] != y,
    ]
    routers, networks = ((float(wrong.sum()) + 1) / (len(wrong) + 1) + ERROR_FLOOR for wrong in errors)
    margins = (logits.amax(1) - logits.mean(1)).sort().values
    margin = float(margins[len(margins) // 2]) if len(margins) else 0
    reliability = max(0, 1 - len(classes) / len(added.rows))
    trust = reliability * NETWORK_TRUST * max(0, 1 - 2 / len(classes))  # Of two classes, any input looks like one.
    lead = routers / networks
    # The router's scores differ by much more than the network's, so a clearly better network needs a steep vote to win.
    vote = reliability * (PRETRAINED_VOTE * lead if task.pretrained else VOTE * max(lead, lead**3))
    return {**columns, "margin": max(margin, MIN_MARGIN), "trust": trust, "vote": vote}

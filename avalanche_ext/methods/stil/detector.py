"""Algorithm 1: find the earlier tasks that are similar to a new one, layer by layer.

Each task keeps a sample of its inputs. Two samples are compared by the Wasserstein distance between their features
(Eq. 10 and 11), once in the original model and once in the learning model. The original model has the initial weights,
and the learning model has those that training has reached.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import ot
import torch
from torch import Tensor

from avalanche_ext.arguments import MIN_KEPT_SAMPLES
from avalanche_ext.core import palette
from avalanche_ext.core.batched import on_host
from avalanche_ext.core.tree import Values
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.engine.trial import Trial
from avalanche_ext.errors import InputError
from avalanche_ext.inspection.classes import Label
from avalanche_ext.inspection.nests import Nest
from avalanche_ext.serving.finished import FinishedTasks

THRESHOLDS = {"calibrated": 0.1, "printed": 0.75}
# In few dimensions the halves of a sample lie so close that a ratio to their distance would be mostly noise.
MIN_WITHIN_SHARE = 0.3
LATEST_SHARE = 1 / 3  # of a shortlist
# Large images would outweigh all else that STIL stores, but batch norm's statistics need a batch of them.
MAX_KEPT_BYTES, ENOUGH_SAMPLES = 4 * 2**20, 32

ByLayer = dict[str, list[int]]


def wasserstein(a: Tensor, b: Tensor) -> float:
    """Eq. 10 and 11: the squared 2-Wasserstein distance between the rows of `a` and `b`, each (samples, features)."""
    if a.shape[1] != b.shape[1]:
        return math.inf
    centre = a.mean(0)  # Squares of uncentred features would cancel in float32.
    cost = torch.cdist(a - centre, b - centre).double().square().numpy()
    scale = float(cost.max())
    return scale * float(ot.emd2([], [], cost / scale)) if 0 < scale < math.inf else scale


def printed_rule(original: Sequence[float], learning: Sequence[float], threshold: float) -> list[bool]:
    """Line 14: a task is similar if learning has brought it nearer, but by less than θ."""

    # Scaled to sum to 1, so that distances in the two models can be compared.
    def shares(distances: Sequence[float]) -> list[float]:
        total = sum(filter(math.isfinite, distances)) or 1.0
        return [distance / total for distance in distances]

    return [0 < before - now < threshold for before, now in zip(shares(original), shares(learning), strict=True)]


def calibrated_distance(a: Tensor, b: Tensor, within_a: dict[int, float] | None = None) -> float:
    """Our measure: how much further apart two samples are than two halves of one. It is about 0 for equal
    distributions, at any scale. `within_a` remembers the distance between the halves of `a`, by their size.
    """
    half = min(len(a), len(b)) // 2
    if 2 * half < MIN_KEPT_SAMPLES:
        return math.inf
    a1, a2, b1, b2 = a[:half], a[half : 2 * half], b[:half], b[half : 2 * half]
    between = wasserstein(a1, b1) + wasserstein(a2, b2)
    within_a = {} if within_a is None else within_a
    if half not in within_a:
        within_a[half] = wasserstein(a1, a2)
    within = within_a[half] + wasserstein(b1, b2)
    unmatched = 2 * float(a.var(0).sum() + b.var(0).sum())  # what `within` would be if rows were paired at random
    unit = max(within, MIN_WITHIN_SHARE * unmatched)
    # Constant features, as after dead units, are no evidence of similarity.
    return (between - within) / unit if within > 0 else math.inf


class Findings(Part):
    """`state["similar"][task][layer]` lists the earlier tasks that were found to be like a task when it began."""

    def found_for(self, task: Label, finished: FinishedTasks) -> dict[str, list[Any]]:
        found, task = self.state["similar"], finished.label(task) if isinstance(task, str) else task
        if task not in found:
            raise InputError(f"Task {task} has not been learnt. Finished tasks: {sorted(found) or 'none'}.")
        return {layer: list(map(finished.name, tasks)) for layer, tasks in found[task].items()}

    def forget(self, task: int) -> None:
        self.state["similar"] = {
            other: {layer: [found for found in tasks if found != task] for layer, tasks in by_layer.items()}
            for other, by_layer in self.state["similar"].items()
            if other != task
        }


class SimilarTasks(Findings):
    """Keeps `state["samples"][task]`, inputs only, and what it found in `state["similar"][task][layer]`.

    Past `compared` earlier tasks, `state["centres"][task]` is the mean of the original model's last features.
    """

    def __init__(
        self,
        samples: int,
        threshold: float | None,
        rule: str = "calibrated",
        layer_wise: bool = True,
        top_k: int = 0,
        compared: int | None = None,
    ) -> None:
        self.compared = compared
        self.samples, self.rule, self.layer_wise, self.top_k = samples, rule, layer_wise, top_k
        self.threshold = THRESHOLDS[rule] if threshold is None else threshold
        self.state = {"samples": {}, "similar": {}}

    def release(self) -> None:
        self.similar: ByLayer = {}  # the tasks that pass the rule, the nearest first
        self.chosen: ByLayer = {}  # the `top_k` nearest tasks, whether they pass it or not
        self.similar_anywhere: list[int] = []  # the tasks that pass it at any layer

    def choose_start(self, task: CurrentTask) -> None:
        if task.returning and not task.unlabelled:  # It keeps the samples and the findings of its first data.
            return
        layers, hidden = task.layers(), task.layers(with_head=False)
        self.similar = {layer: [] for layer in hidden}
        ranked = dict.fromkeys(hidden, list(reversed(task.earlier)))
        if self.samples:
            count = max(task.data.affordable(self.samples, budget=MAX_KEPT_BYTES), min(self.samples, ENOUGH_SAMPLES))
            self.state["samples"][task.key] = palette.pack(task.data.sample(count)[0])
            self.state.get("centres", {}).pop(task.key, None)
            if earlier := self._shortlist(task, layers[-1:]):
                found, by_distance = self._detect(task, layers if self.layer_wise else layers[-1:], earlier)
                deciding = {layer: layer if self.layer_wise else layers[-1] for layer in hidden}
                self.similar = {layer: list(found[at]) for layer, at in deciding.items()}
                ranked = {layer: list(dict.fromkeys(found[at] + by_distance[at])) for layer, at in deciding.items()}
                # Rank by the deepest layer first, since that is what a head reads.
                self.similar_anywhere = list(dict.fromkeys(other for at in reversed(found.values()) for other in at))
        if self.top_k and not task.unlabelled:
            self.chosen = {layer: self.choose(tasks) for layer, tasks in ranked.items()}
        self.state["similar"][task.key] = {layer: sorted(tasks) for layer, tasks in self.similar.items()}

    def kept(self, task: int) -> Nest:
        return palette.unpack(self.state["samples"][task])

    def choose(self, ranked: list[int]) -> list[int]:
        return ranked[: self.top_k]

    def forget(self, task: int) -> None:
        self.state["samples"].pop(task, None)
        self.state.get("centres", {}).pop(task, None)
        super().forget(task)

    def _shortlist(self, task: CurrentTask, last_layer: list[str]) -> list[int]:
        """The earlier tasks that are compared in full. If there are too many, these are the latest ones, which have
        inherited the most, and those whose features have the nearest mean.
        """
        earlier = [other for other in self.state["samples"] if other != task.key]
        if self.compared is None or len(earlier) <= self.compared:
            return earlier
        trial, centres = task.trial(task.alike(task.without_head(task.initial))), self.state.setdefault("centres", {})
        for other in [other for other in self.state["samples"] if other not in centres]:
            features = self._features(task, trial, other, last_layer).values()
            centres[other] = torch.cat([torch.zeros(0), *(rows.mean(0) for rows in features)]).to(task.store.device)
        means = on_host({str(other): centre for other, centre in centres.items()})
        own, latest = means[str(task.key)], earlier[-math.ceil(LATEST_SHARE * self.compared) :]

        def remoteness(other: int) -> float:
            theirs = means[str(other)]
            return -1 if other in latest else float(own.dist(theirs)) if own.shape == theirs.shape else math.inf

        nearest = sorted(earlier, key=remoteness)[: self.compared]
        return [other for other in earlier if other in nearest]

    def _features(self, task: CurrentTask, trial: Trial, of: int, layers: list[str]) -> Values:
        """On the CPU, where the distances are solved. There are none if the model cannot take that task's inputs."""
        kept = [self.kept(of)] if layers else []
        is_usable = layers and (of == task.key or task.has_inputs_like(of) or trial.accepts(kept))
        return on_host(trial.features(layers, kept)) if is_usable else {}

    def _detect(self, task: CurrentTask, layers: list[str], earlier: list[int]) -> tuple[ByLayer, ByLayer]:
        """Returns two lists for each layer, both nearest first: the similar tasks, and all tasks."""
        original = self.distances(task, task.initial, layers, dict.fromkeys(earlier, layers))
        needs_all = self.rule == "printed" or (self.top_k > 0 and not task.unlabelled)
        undecided = {
            other: [layer for layer in layers if needs_all or original[layer][index] < self.threshold]
            for index, other in enumerate(earlier)
        }
        learning = self.distances(task, {}, layers, undecided)
        found, by_distance = {}, {}
        for layer in layers:
            if self.rule == "printed":
                similar = printed_rule(original[layer], learning[layer], self.threshold)
            else:
                similar = [max(pair) < self.threshold for pair in zip(original[layer], learning[layer], strict=True)]
            ranked = sorted(zip(learning[layer], earlier, similar, strict=True))
            found[layer] = [other for _, other, is_similar in ranked if is_similar]
            by_distance[layer] = [other for _, other, _ in ranked]
        return found, by_distance

    def distances(
        self, task: CurrentTask, values: Values, layers: list[str], wanted: dict[int, list[str]]
    ) -> dict[str, list[float]]:
        """By layer, the distance to each earlier task, in the model with `values`. It is infinite at the layers that
        are not `wanted` of that task.
        """
        is_printed = self.rule == "printed"
        measure = {layer: wasserstein if is_printed else partial(calibrated_distance, within_a={}) for layer in layers}
        trial = task.trial(task.alike(task.without_head(values)))
        distances: dict[str, list[float]] = {layer: [] for layer in layers}
        new = self._features(task, trial, task.key, layers)
        for other, at in wanted.items():
            old = self._features(task, trial, other, at)
            for layer in layers:
                comparable = layer in new and layer in old
                distances[layer].append(measure[layer](new[layer], old[layer]) if comparable else math.inf)
        return distances

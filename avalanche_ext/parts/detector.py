"""STIL's validation samples and its layer-wise detector of similar tasks (Algorithm 1)."""

from avalanche_ext.core import palette
from avalanche_ext.core.similarity import calibrated_distance, printed_rule, wasserstein
from avalanche_ext.core.tree import Values
from avalanche_ext.inspection.nests import Nest
from avalanche_ext.inspection.roles import Role
from avalanche_ext.inspection.tensors import owner
from avalanche_ext.parts.findings import ByLayer, Findings
from avalanche_ext.parts.part import Part
from avalanche_ext.parts.task import CurrentTask

THRESHOLDS = {"calibrated": 0.1, "printed": 0.75}


class SimilarTasks(Findings):
    """Keeps `state["samples"][task]`, inputs only, and what it found in `state["similar"][task][layer]`."""

    def __init__(
        self, samples: int, threshold: float | None, rule: str = "calibrated", layer_wise: bool = True, top_k: int = 0
    ) -> None:
        self.samples, self.rule, self.layer_wise, self.top_k = samples, rule, layer_wise, top_k
        self.threshold = THRESHOLDS[rule] if threshold is None else threshold
        self.state = {"samples": {}, "similar": {}}

    def release(self) -> None:
        self.similar: ByLayer = {}  # nearest first
        self.chosen: ByLayer = {}  # the top k, similar or not
        self.nearest: list[int] = []  # similar at any layer, nearest first

    def choose_start(self, task: CurrentTask) -> None:
        layers = task.layers()
        hidden = [layer for layer in layers if layer not in map(owner, task.names(Role.HEAD))]
        self.similar = {layer: [] for layer in hidden}
        ranked = dict.fromkeys(hidden, [other for other in reversed(task.earlier) if other != task.key])
        if self.samples:
            self.state["samples"][task.key] = palette.pack(task.data.sample(self.samples)[0])
            if earlier := [other for other in self.state["samples"] if other != task.key]:
                found, by_distance = self._detect(task, layers if self.layer_wise else layers[-1:], earlier)
                deciding = {layer: layer if self.layer_wise else layers[-1] for layer in hidden}
                self.similar = {layer: list(found[at]) for layer, at in deciding.items()}
                ranked = {layer: list(dict.fromkeys(found[at] + by_distance[at])) for layer, at in deciding.items()}
                # Deeper layers speak first, as they are what a head reads.
                self.nearest = list(dict.fromkeys(other for at in reversed(found.values()) for other in at))
        if self.top_k and not task.unlabelled:
            self.chosen = {layer: self.choose(tasks) + [task.key] * task.returning for layer, tasks in ranked.items()}
        self.state["similar"][task.key] = {layer: sorted(tasks) for layer, tasks in self.similar.items()}

    def kept(self, task: int) -> Nest:
        return palette.unpack(self.state["samples"][task])

    def choose(self, ranked: list[int]) -> list[int]:
        return ranked[: self.top_k]

    def forget(self, task: int) -> None:
        self.state["samples"].pop(task, None)
        super().forget(task)

    def _detect(self, task: CurrentTask, layers: list[str], earlier: list[int]) -> tuple[ByLayer, ByLayer]:
        """By layer, the similar tasks and all tasks, nearest first."""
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
        measure = wasserstein if self.rule == "printed" else calibrated_distance
        trial = task.trial(task.body(values))
        distances: dict[str, list[float]] = {layer: [] for layer in layers}
        new = trial.features(layers, [self.kept(task.key)])
        for other, at in wanted.items():
            old = trial.features(at, [self.kept(other)]) if at else {}
            for layer in layers:
                comparable = layer in new and layer in old
                distances[layer].append(measure(new[layer], old[layer]) if comparable else float("inf"))
        return distances


class StartFromSimilarTasks(Part):
    """A task starts from a similar task's head and, where tasks have own parts, from its own part of each layer."""

    def __init__(self, detector: SimilarTasks, head: bool) -> None:
        self.detector, self.head = detector, head

    def choose_start(self, task: CurrentTask) -> None:
        found, heads = self.detector, task.names(Role.HEAD)
        if task.returning:
            return
        # The latest similar task has inherited from the earlier ones, so its own part holds the most.
        order = task.earlier[::-1] if found.chosen else found.nearest
        wanted = dict.fromkeys(heads if self.head else (), found.nearest)
        for name in task.trained - set(heads) if found.chosen else ():
            wanted[name] = found.similar.get(owner(name), [])
        for name, similar in wanted.items():
            if donors := [other for other in order if other in similar and other in task.store]:
                task.inherit(donors[0], [name])

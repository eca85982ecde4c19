"""STIL's validation samples and its layer-wise detector of similar tasks (Algorithm 1)."""

from typing import Any, Literal

from torch import Tensor

from avalanche_ext.core.capture import layer_features
from avalanche_ext.core.plan import Role
from avalanche_ext.core.similarity import MIN_SAMPLES, calibrated_distance, printed_rule, wasserstein
from avalanche_ext.core.slots import Values, owner
from avalanche_ext.errors import require
from avalanche_ext.plugins.base import MethodPlugin, Strategy, sample

Rule = Literal["calibrated", "printed"]
THRESHOLDS = {"calibrated": 0.1, "printed": 0.75}


class SimilarTasks(MethodPlugin):
    """Keeps `state["samples"][task]`, inputs only, and what it found in `state["similar"][task][layer]`."""

    def __init__(
        self, samples: int, threshold: float | None, rule: Rule = "calibrated", layer_wise: bool = True, top_k: int = 0
    ) -> None:
        super().__init__()
        require(rule in THRESHOLDS, "similarity_rule", rule, "'calibrated' or 'printed'")
        require(samples == 0 or samples >= MIN_SAMPLES, "kept_samples", samples, f"0 or at least {MIN_SAMPLES}")
        require(isinstance(top_k, int) and top_k >= 0, "top_k", top_k, "a whole number, at least 0")
        self.samples, self.rule, self.layer_wise, self.top_k = samples, rule, layer_wise, top_k
        self.threshold = THRESHOLDS[rule] if threshold is None else threshold
        self.state = {"samples": {}, "similar": {}}

    def before_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        task, name = strategy.task, strategy.task_name()
        layers = weight_layers(strategy)
        hidden = [layer for layer in layers if layer not in map(owner, task.names(Role.HEAD))]
        task.similar = {layer: [] for layer in hidden}
        earlier = [other for other in strategy.memory.tasks if other != name]
        ranked = dict.fromkeys(hidden, earlier[::-1])
        if self.samples:
            self.state["samples"][name], _ = sample(strategy.adapted_dataset, self.samples, strategy.device)
            if earlier := [other for other in self.state["samples"] if other != name]:
                found, by_distance = self._detect(strategy, layers if self.layer_wise else layers[-1:], name, earlier)
                deciding = {layer: layer if self.layer_wise else layers[-1] for layer in hidden}
                task.similar = {layer: list(found[at]) for layer, at in deciding.items()}
                ranked = {layer: list(dict.fromkeys(found[at] + by_distance[at])) for layer, at in deciding.items()}
                # Deeper layers speak first, as they are what a head reads.
                task.nearest = list(dict.fromkeys(other for at in reversed(found.values()) for other in at))
        if self.top_k and not task.continues:
            task.chosen = {layer: self.choose(tasks) + [name] * task.returning for layer, tasks in ranked.items()}
        self.state["similar"][name] = {layer: sorted(tasks) for layer, tasks in task.similar.items()}

    def choose(self, ranked: list[int]) -> list[int]:
        return ranked[: self.top_k]

    def _detect(
        self, strategy: Strategy, layers: list[str], name: int, earlier: list[int]
    ) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
        """By layer, the similar tasks and all tasks, nearest first."""
        original = self.distances(
            strategy, strategy.memory.state["origin"], layers, name, dict.fromkeys(earlier, layers)
        )
        needs_all = self.rule == "printed" or (self.top_k > 0 and not strategy.task.continues)
        undecided = {
            other: [layer for layer in layers if needs_all or original[layer][index] < self.threshold]
            for index, other in enumerate(earlier)
        }
        learning = self.distances(strategy, {}, layers, name, undecided)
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
        self, strategy: Strategy, values: Values, layers: list[str], name: int, wanted: dict[int, list[str]]
    ) -> dict[str, list[float]]:
        """By layer, the distance from task `name` to each earlier one, in the model with `values`. It is infinite at
        the layers that are not `wanted` of that task.
        """
        measure = wasserstein if self.rule == "printed" else calibrated_distance
        samples: dict[int, Tensor] = self.state["samples"]
        distances: dict[str, list[float]] = {layer: [] for layer in layers}
        with strategy.showing(strategy.task.label, body(strategy, values)) as forward:
            new = layer_features(strategy.task.slots, layers, forward, samples[name])
            for other, at in wanted.items():
                old = layer_features(strategy.task.slots, at, forward, samples[other]) if at else {}
                for layer in layers:
                    comparable = layer in new and layer in old
                    distances[layer].append(measure(new[layer], old[layer]) if comparable else float("inf"))
        return distances


class StartFromSimilarTasks(MethodPlugin):
    """A task starts from a similar task's head and, where tasks have own parts, from its own part of each layer."""

    def __init__(self, head: bool) -> None:
        super().__init__()
        self.head = head

    def before_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        task, memory = strategy.task, strategy.memory
        if task.returning:
            return
        # The latest similar task has inherited from the earlier ones, so its own part holds the most.
        order = memory.tasks[::-1] if task.chosen else task.nearest
        wanted = dict.fromkeys(task.names(Role.HEAD) if self.head else (), task.nearest)
        for name in task.trained - set(task.names(Role.HEAD)) if task.chosen else ():
            wanted[name] = task.similar.get(owner(name), [])
        for name, similar in wanted.items():
            if donors := [other for other in order if other in similar and other in memory]:
                task.parents[name] = donors[0]
        for donor in set(task.parents.values()):
            values = memory.view(donor)
            task.slots.assign({name: values[name] for name, parent in task.parents.items() if parent == donor})


def weight_layers(strategy: Strategy) -> list[str]:
    """The modules that hold a weight matrix, in the order they are called."""
    task = strategy.task
    weights = task.names(Role.LAYER, Role.MATRIX, Role.HEAD, Role.FROZEN)
    holders = {owner(name) for name in weights if task.slots[name].dim() > 1}
    return [layer for layer in strategy.plan["order"] if layer in holders]


def body(strategy: Strategy, values: Values) -> Values:
    """`values` without the head, whose size differs between tasks."""
    return {n: v for n, v in values.items() if strategy.task.roles.get(n) not in (Role.HEAD, Role.CLASSES)}

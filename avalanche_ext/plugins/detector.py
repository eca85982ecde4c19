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
        self, samples: int, threshold: float | None, rule: Rule = "calibrated", layer_wise: bool = True
    ) -> None:
        super().__init__()
        require(rule in THRESHOLDS, "similarity_rule", rule, "'calibrated' or 'printed'")
        require(samples == 0 or samples >= MIN_SAMPLES, "kept_samples", samples, f"0 or at least {MIN_SAMPLES}")
        self.samples, self.rule, self.layer_wise = samples, rule, layer_wise
        self.threshold = THRESHOLDS[rule] if threshold is None else threshold
        self.state = {"samples": {}, "similar": {}}

    def before_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        task, name = strategy.task, strategy.task_name()
        layers = weight_layers(strategy)
        hidden = [layer for layer in layers if layer not in map(owner, task.names(Role.HEAD))]
        task.similar = {layer: [] for layer in hidden}
        if self.samples:
            self.state["samples"][name], _ = sample(strategy.adapted_dataset, self.samples, strategy.device)
            if earlier := [other for other in self.state["samples"] if other != name]:
                found = self._detect(strategy, layers if self.layer_wise else layers[-1:], name, earlier)
                task.similar = {layer: list(found[layer if self.layer_wise else layers[-1]]) for layer in hidden}
                # Deeper layers speak first, as they are what a head reads.
                task.nearest = list(dict.fromkeys(other for at in reversed(found.values()) for other in at))
        self.state["similar"][name] = {layer: sorted(tasks) for layer, tasks in task.similar.items()}

    def _detect(self, strategy: Strategy, layers: list[str], name: int, earlier: list[int]) -> dict[str, list[int]]:
        """By layer, the similar tasks, nearest first."""
        original = self.distances(
            strategy, strategy.memory.state["origin"], layers, name, dict.fromkeys(earlier, layers)
        )
        undecided = {
            other: [layer for layer in layers if self.rule == "printed" or original[layer][index] < self.threshold]
            for index, other in enumerate(earlier)
        }
        learning = self.distances(strategy, {}, layers, name, undecided)
        found = {}
        for layer in layers:
            if self.rule == "printed":
                similar = printed_rule(original[layer], learning[layer], self.threshold)
            else:
                similar = [max(pair) < self.threshold for pair in zip(original[layer], learning[layer], strict=True)]
            ranked = sorted(zip(learning[layer], earlier, similar, strict=True))
            found[layer] = [other for _, other, is_similar in ranked if is_similar]
        return found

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


class HeadFromNearestTask(MethodPlugin):
    """STIL's transfer, as we read it: a new task's head starts from the most similar task's."""

    def __init__(self, enabled: bool) -> None:
        super().__init__()
        self.enabled = enabled

    def before_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        task = strategy.task
        donor = next((other for other in task.nearest if other in strategy.memory), None)
        if self.enabled and donor is not None and not task.returning:
            values = strategy.memory.view(donor)
            task.slots.assign({name: values[name] for name in task.names(Role.HEAD)})


def weight_layers(strategy: Strategy) -> list[str]:
    """The modules that hold a weight matrix, in the order they are called."""
    task = strategy.task
    weights = task.names(Role.LAYER, Role.MATRIX, Role.HEAD, Role.FROZEN)
    holders = {owner(name) for name in weights if task.slots[name].dim() > 1}
    return [layer for layer in strategy.plan["order"] if layer in holders]


def body(strategy: Strategy, values: Values) -> Values:
    """`values` without the head, whose size differs between tasks."""
    return {n: v for n, v in values.items() if strategy.task.roles.get(n) not in (Role.HEAD, Role.CLASSES)}

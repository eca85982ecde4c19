"""Where a task that keeps its own weights starts from."""

from statistics import fmean
from typing import Any

from torch import Tensor

from avalanche_ext.core.capture import layer_features
from avalanche_ext.core.plan import Role
from avalanche_ext.core.probe import probe_error
from avalanche_ext.core.slots import Values, owner
from avalanche_ext.plugins.base import MethodPlugin, Strategy, sample
from avalanche_ext.plugins.detector import body, weight_layers
from avalanche_ext.plugins.held_out import held_out_logits

PROBE_SAMPLES = 512
MAX_PROBED_LAYERS = 5
MAX_CANDIDATES = 4
# Probe errors closer than this are a tie.
MARGIN = 0.02


class FreshOrWarmStart(MethodPlugin):
    """Every task starts from the initial weights or, if `warm`, from all of the previous task's."""

    def __init__(self, warm: bool) -> None:
        super().__init__()
        self.warm = warm

    def before_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        task, memory = strategy.task, strategy.memory
        if memory.tasks and not task.returning:
            start_afresh(strategy)
            if self.warm:
                inherit(strategy, memory.tasks[-1], list(task.policies))


class BestStart(MethodPlugin):
    """Inherit from the earlier task whose features predict the new labels best, below its most useful layer.
    Deeper layers start afresh, and so does all of a task that no earlier features help.
    """

    def __init__(self, enabled: bool) -> None:
        super().__init__()
        self.enabled = enabled

    def before_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        task, memory = strategy.task, strategy.memory
        if not memory.tasks or task.returning:
            return
        start_afresh(strategy)
        if not self.enabled:
            return
        x, y = sample(strategy.adapted_dataset, PROBE_SAMPLES, strategy.device)
        layers = weight_layers(strategy)[1:]  # The first layer's input owes nothing to any weight.
        layers = layers[::-1][:: -(-len(layers) // MAX_PROBED_LAYERS) or 1][::-1]
        fresh = self._errors(strategy, {}, layers, x, y)
        if not fresh:
            return
        errors = {c: self._errors(strategy, memory.view(c), list(fresh), x, y) for c in self._candidates(strategy)}
        means = {candidate: fmean(by_layer.values()) for candidate, by_layer in errors.items()}
        # On a tie the later task wins: it has inherited from more tasks.
        parent = next(c for c in reversed(memory.tasks) if c in means and means[c] <= min(means.values()) + MARGIN / 2)
        helped = [layer for layer in fresh if errors[parent][layer] < fresh[layer] - MARGIN]
        if helped and not self._inherit_whole_if_it_predicts(strategy, parent, x, y):
            # The layer that gives the best features is already fitted to the parent's classes, and relearns better
            # from scratch. So it is the first to start afresh, unless that would leave nothing to inherit.
            called = weight_layers(strategy)
            reader = called.index(min(helped, key=errors[parent].__getitem__))
            depth = strategy.plan["order"].index(called[max(1, reader - 1)])
            below = [
                name for name in task.policies if task.roles[name] != Role.HEAD and _is_before(strategy, name, depth)
            ]
            inherit(strategy, parent, below)

    def _candidates(self, strategy: Strategy) -> list[int]:
        """The nearest similar task, the latest similar ones, then the latest of any kind."""
        nearest, latest = strategy.task.nearest, strategy.memory.tasks[::-1]
        ranked = [*nearest[:1], *[task for task in latest if task in nearest][:2], *latest]
        return list(dict.fromkeys(ranked))[:MAX_CANDIDATES]

    def _errors(self, strategy: Strategy, values: Values, layers: list[str], x: Tensor, y: Tensor) -> dict[str, float]:
        with strategy.showing(strategy.task.label, body(strategy, values)) as forward:
            features = layer_features(strategy.task.slots, layers, forward, x)
        return {layer: probe_error(features[layer], y) for layer in features}

    def _inherit_whole_if_it_predicts(self, strategy: Strategy, parent: int, x: Tensor, y: Tensor) -> bool:
        """A parent whose own head beats an untrained one was trained on much the same problem."""
        task = strategy.task

        def loss() -> float:
            return float(strategy._criterion(held_out_logits(strategy, task.label, {}, x, y), y))

        fresh_loss, fresh, parents = loss(), task.slots.snapshot(), dict(task.parents)
        inherit(strategy, parent, list(task.policies))
        if loss() < fresh_loss:
            return True
        task.slots.assign(fresh)
        task.parents = parents
        return False


def start_afresh(strategy: Strategy) -> None:
    """A parameter that the user has frozen cannot be learnt again, so it stays as the last task left it."""
    task, origin = strategy.task, body(strategy, strategy.memory.state["origin"])
    task.parents = dict.fromkeys(task.frozen, strategy.memory.tasks[-1])
    task.slots.assign({name: value for name, value in origin.items() if name not in task.parents})


def inherit(strategy: Strategy, parent: int, names: list[str]) -> None:
    task, values = strategy.task, strategy.memory.view(parent)
    inheritable = values.keys() - task.frozen - set(task.names(Role.CLASSES))
    names = [name for name in names if name in inheritable]
    task.slots.assign({name: values[name] for name in names})
    task.parents.update(dict.fromkeys(names, parent))


def _is_before(strategy: Strategy, name: str, depth: int) -> bool:
    """A module that is never called itself, such as attention's out_proj, goes with the one that holds it."""
    order, module = strategy.plan["order"], owner(name)
    while module and module not in order:
        module = owner(module)
    return not module or order.index(module) < depth

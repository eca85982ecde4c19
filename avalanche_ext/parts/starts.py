"""Where a task that keeps its own weights starts from."""

from statistics import fmean

from avalanche_ext.core.probe import probe_error
from avalanche_ext.core.tree import Values
from avalanche_ext.inspection.nests import tensors_in
from avalanche_ext.inspection.roles import Role
from avalanche_ext.inspection.tensors import owner
from avalanche_ext.parts.part import Part
from avalanche_ext.parts.related import RelatedTasks
from avalanche_ext.parts.task import CurrentTask
from avalanche_ext.training.experiences import is_label_column
from avalanche_ext.training.host import Batch

PROBE_SAMPLES = 512
MAX_PROBED_LAYERS = 5
MAX_CANDIDATES = 4
# Probe errors closer than this are a tie.
MARGIN = 0.02
NEARLY_BEST = 0.8


class FreshStart(Part):
    """Every task starts from the initial weights."""

    def choose_start(self, task: CurrentTask) -> None:
        if task.earlier and not task.returning:
            _start_afresh(task)


class WarmStart(Part):
    """Every task starts from all of the previous task's weights."""

    def choose_start(self, task: CurrentTask) -> None:
        if task.earlier and not task.returning:
            _start_afresh(task)
            _inherit(task, task.earlier[-1], list(task.tensors))


class BestStart(Part):
    """Inherit all of a related task. Failing one, inherit from the recent task whose features predict the new labels
    best, below its most useful layer. Deeper layers start afresh, and so does a task that no earlier features help.
    """

    def __init__(self, related: RelatedTasks | None = None) -> None:
        self.related = related

    def release(self) -> None:
        self.whole_parent: int | None = None

    def choose_start(self, task: CurrentTask) -> None:
        if not task.earlier or task.returning:
            return
        _start_afresh(task)
        if skills := self.related.skills if self.related else {}:
            # A later task has inherited from more, so it wins unless it is clearly worse.
            self.whole_parent = [t for t, skill in skills.items() if skill >= NEARLY_BEST * max(skills.values())][-1]
            _inherit(task, self.whole_parent, list(task.tensors))
            return
        batch = task.data.sample(PROBE_SAMPLES)
        if task.caller.has_own_loss and not is_label_column(batch[1]):  # Tokens are no targets for a regression.
            _inherit_whole_if_it_predicts(task, task.earlier[-1], batch)
            return
        layers = task.layers()[1:]  # The first layer's input owes nothing to any weight.
        layers = layers[::-1][:: -(-len(layers) // MAX_PROBED_LAYERS) or 1][::-1]
        fresh = _probe_errors(task, {}, layers, batch)
        if not fresh:
            return
        recent = task.earlier[-MAX_CANDIDATES:]
        errors = {c: _probe_errors(task, task.store.values(c), list(fresh), batch) for c in recent}
        means = {candidate: fmean(by_layer.values()) for candidate, by_layer in errors.items()}
        # On a tie the later task wins: it has inherited from more tasks.
        parent = next(c for c in reversed(task.earlier) if c in means and means[c] <= min(means.values()) + MARGIN / 2)
        helped = [layer for layer in fresh if errors[parent][layer] < fresh[layer] - MARGIN]
        if helped and not _inherit_whole_if_it_predicts(task, parent, batch):
            # The layer that gives the best features is already fitted to the parent's classes, and relearns better
            # from scratch. So it is the first to start afresh, unless that would leave nothing to inherit.
            called, order = task.layers(), task.plan["order"]
            depth = order.index(called[max(1, called.index(min(helped, key=errors[parent].__getitem__)) - 1)])
            below = [name for name in task.tensors if task.role(name) != Role.HEAD and _is_before(order, name, depth)]
            _inherit(task, parent, below)


def _probe_errors(task: CurrentTask, values: Values, layers: list[str], batch: Batch) -> dict[str, float]:
    features = task.trial(task.body(values)).features(layers, batch)
    return {layer: probe_error(features[layer], next(tensors_in(batch[1]))) for layer in features}


def _inherit_whole_if_it_predicts(task: CurrentTask, parent: int, batch: Batch) -> bool:
    """A parent whose own head beats an untrained one was trained on much the same problem."""
    fresh_loss, parents = task.trial().loss(batch), dict(task.parents)
    fresh = {name: task.tensors[name].detach().clone() for name in task.tensors.keys() - task.frozen}
    _inherit(task, parent, list(task.tensors))
    if task.trial().loss(batch) < fresh_loss:
        return True
    task.tensors.assign(fresh)
    task.parents = parents
    return False


def _start_afresh(task: CurrentTask) -> None:
    """A parameter that the user has frozen cannot be learnt again, so it stays as the last task left it."""
    task.parents = dict.fromkeys(task.frozen, task.earlier[-1])
    task.tensors.assign({name: value for name, value in task.body(task.initial).items() if name not in task.parents})


def _inherit(task: CurrentTask, parent: int, names: list[str]) -> None:
    fixed = {*task.frozen, *task.names(Role.CLASSES)}
    task.inherit(parent, [name for name in names if name not in fixed])


def _is_before(order: list[str], name: str, depth: int) -> bool:
    """A module that is never called itself, such as attention's out_proj, goes with the one that holds it."""
    module = owner(name)
    while module and module not in order:
        module = owner(module)
    return not module or order.index(module) < depth

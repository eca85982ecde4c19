"""Where a task that keeps its own weights starts from, and how it keeps what its parent knew."""

from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_ext.core.devices import precise
from avalanche_ext.core.tree import Values
from avalanche_ext.engine.host import Batch
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.engine.trial import Trial
from avalanche_ext.inspection.nests import ABSENT_CLASS, logits_of, tensors_in
from avalanche_ext.inspection.roles import Role
from avalanche_ext.inspection.targets import is_id_column
from avalanche_ext.inspection.tensors import owner
from avalanche_ext.methods.one import inheritable
from avalanche_ext.methods.plus.related import RelatedTasks

PROBE_SAMPLES = 512
MAX_PROBED_LAYERS = 5
MAX_CANDIDATES = 4
# Probe errors closer than this are a tie.
MARGIN = 0.02
NEARLY_BEST = 0.8
RIDGE = 0.5
DISTILLATION_TEMPERATURE, DISTILLATION_WEIGHT = 2, 0.25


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
        task.start_afresh()
        if skills := self.related.skills if self.related else {}:
            # A later task has inherited from more, so it wins unless it is clearly worse.
            self.whole_parent = [t for t, skill in skills.items() if skill >= NEARLY_BEST * max(skills.values())][-1]
            task.inherit(self.whole_parent, inheritable(task))
            return
        batch = task.data.labelled_sample(PROBE_SAMPLES)
        # Tokens are no targets for a regression.
        if task.passes.have_own_loss and not task.passes.targets.are_classes(batch[1]):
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
            called, order = task.layers(), task.call_order
            depth = order.index(called[max(1, called.index(min(helped, key=errors[parent].__getitem__)) - 1)])
            body = [name for name in inheritable(task) if task.role(name) != Role.HEAD]
            task.inherit(parent, [name for name in body if _is_before(order, name, depth)])


def probe_error(features: Tensor, targets: Tensor) -> float:
    """How badly features (samples, width) predict the targets: the leave-one-out squared error of a ridge regression,
    as a share of the error of predicting the mean.

    It has a closed form, so it needs no training and no held-out samples.
    """
    if is_id_column(targets):
        targets = F.one_hot(targets.unique(return_inverse=True)[1])
    y = precise(targets.reshape(len(targets), -1))
    y, x = y - y.mean(0), precise(features) - precise(features).mean(0)
    energy = x.square().sum()
    if not (0 < energy < torch.inf and y.any()):
        return 1.0
    x = x * (len(x) / energy).sqrt()
    if x.shape[1] < len(x):
        inner = x.T @ x
        inner.diagonal().add_(RIDGE)
        solved = torch.linalg.solve(inner, x.T)
        fitted, leverage = x @ (solved @ y), (x * solved.T).sum(1)
    else:
        outer = x @ x.T
        hat = torch.linalg.solve(outer + RIDGE * torch.eye(len(x), device=x.device), outer)
        fitted, leverage = hat @ y, hat.diagonal()
    left_out = (y - fitted) / (1 - leverage - 1 / len(x)).clamp(min=1e-6)[:, None]
    return float(left_out.square().sum() / y.square().sum())


def _probe_errors(task: CurrentTask, values: Values, layers: list[str], batch: Batch) -> dict[str, float]:
    features = task.trial(task.alike(task.without_head(values))).features(layers, batch)
    return {layer: probe_error(features[layer], next(tensors_in(batch[1]))) for layer in features}


def _inherit_whole_if_it_predicts(task: CurrentTask, parent: int, batch: Batch) -> bool:
    """A parent whose own head beats an untrained one was trained on much the same problem."""
    trial = task.trial(task.tensors.snapshot())
    fresh_loss = trial.loss(batch)
    trial.tensors.assign(task.as_inherited(parent, inheritable(task)))
    if predicts := trial.loss(batch) < fresh_loss:
        task.inherit(parent, inheritable(task))
    return predicts


def _is_before(order: list[str], name: str, depth: int) -> bool:
    """A module that is never called itself, such as attention's out_proj, goes with the one that holds it."""
    module = owner(name)
    while module and module not in order:
        module = owner(module)
    return not module or order.index(module) < depth


class DistilParent(Part):
    """Fine-tuning on a small task overwrites what the parent knew of the same problem. So the task also learns to
    give the parent's probabilities on its own inputs.
    """

    def __init__(self, start: BestStart) -> None:
        self.start = start

    def release(self) -> None:
        self._teacher: Trial | None = None

    def begin(self, task: CurrentTask) -> None:
        if self.start.whole_parent is not None:
            self._teacher = task.trial(of=self.start.whole_parent)

    def needs_our_loop(self, task: CurrentTask) -> str | None:
        return "imitating a related task (blend=False switches it off)" if self._teacher else None

    def shape_loss(self, task: CurrentTask) -> Tensor | None:
        if self._teacher is None or (batch := task.batch) is None or not task.passes.targets.are_classes(batch[1]):
            return None
        taught, learnt = logits_of(self._teacher.run(batch)), logits_of(task.outputs)
        if taught.dim() != 2 or self.start.whole_parent is None:
            return None
        taught = task.logits_from(self.start.whole_parent, taught)
        taught, learnt = (logits[:, : min(taught.shape[1], learnt.shape[1])].float() for logits in (taught, learnt))
        absent = (taught == ABSENT_CLASS) | (learnt == ABSENT_CLASS)  # Only classes that both heads have count.
        wanted, given = (z.masked_fill(absent, ABSENT_CLASS) / DISTILLATION_TEMPERATURE for z in (taught, learnt))
        divergence = F.kl_div(given.log_softmax(1), wanted.softmax(1), reduction="batchmean")
        return DISTILLATION_WEIGHT * DISTILLATION_TEMPERATURE**2 * divergence

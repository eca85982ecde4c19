"""On a pretrained model, a new head starts as the nearest-mean classifier of the task's classes.

A random head sends random gradients into the first steps, which spoil the pretrained features.
"""

import math

import torch
from torch import Tensor, nn

from avalanche_ext.engine.part import Part
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.inspection.capture import watching
from avalanche_ext.inspection.nests import logits_of
from avalanche_ext.inspection.roles import Role
from avalanche_ext.inspection.tensors import owner
from avalanche_ext.methods.plus.related import MIN_SKILL, kappa

SAMPLES, BATCH = 1024, 256
# At a class's mean, its logit leads the others by about this much. A larger lead would leave nothing to learn.
MARGIN = 6
ABSENT_LOGIT = -12
HALVINGS = 6


class HeadFromMeans(Part):
    """It leaves a head alone that predicts the labels already, or that is not one linear layer with a bias."""

    def choose_start(self, task: CurrentTask) -> None:
        names = [name for name in task.names(Role.HEAD) if name in task.trained]
        is_linear = len(names) == 2 and type(task.tensors.modules[owner(names[0])]) is nn.Linear
        has_classes = task.passes.targets.are_classes(task.passes.example[1])
        if not (task.pretrained and is_linear and has_classes) or task.returning:
            return
        if (seen := _through_head(task, owner(names[0]))) is None or kappa(seen[1], seen[2]) > MIN_SKILL:
            return
        features, _, y = seen
        classes, places = y.unique(return_inverse=True)
        shares = nn.functional.normalize(nn.functional.one_hot(places).T.float(), p=1)
        with torch.autocast(features.device.type, enabled=False):
            means = task.passes.mean_over_processes(shares @ features)
        offsets = means - means.mean(0)
        if 0 < (spread := offsets.square().sum(1).mean()) < torch.inf:
            weight, bias = sorted((task.tensors[name].detach() for name in names), key=Tensor.dim, reverse=True)
            rows = _scale(task, features, places, means, MARGIN / spread) * offsets
            weight.zero_()[classes] = rows.to(weight)
            bias.fill_(ABSENT_LOGIT)[classes] = -(rows * (means + means.mean(0))).sum(1).to(bias) / 2


def _scale(task: CurrentTask, features: Tensor, places: Tensor, means: Tensor, usual: Tensor) -> Tensor:
    """Where classes overlap, the usual scale makes the head so sure of its errors that its loss is above that of
    guessing. Its gradients would then spoil the features, so the scale is halved as often as gives the least loss.
    """
    counts = places.bincount()[places]
    checked = counts > 1  # A class's only sample says nothing of how new ones lie around its mean.
    if not checked.any():
        return usual
    distances, places, counts = torch.cdist(features[checked], means).square(), places[checked], counts[checked]
    # On average, a new sample's squared distance from its class's mean is larger by this factor.
    distances[torch.arange(len(places)), places] *= (counts + 1) / (counts - 1)
    scales = [usual / 2**halvings for halvings in range(HALVINGS + 1)]
    losses = torch.stack([nn.functional.cross_entropy(-scale / 2 * distances, places) for scale in scales])
    losses = task.passes.mean_over_processes(losses)
    return scales[int(losses.argmin())] if losses[0] > math.log(len(means)) else usual


def _through_head(task: CurrentTask, head: str) -> tuple[Tensor, Tensor, Tensor] | None:
    """Some samples' inputs to the head, their logits and their classes. None if the head's outputs are no logits."""
    trial, received, found = task.trial(), [], []
    layer = trial.tensors.modules[head]
    with watching({head: layer}, lambda _, __, args, kwargs: received.append([*args, *kwargs.values()][0])):
        for batch in task.data.batches_of(task.data.rare_classes_first(SAMPLES), BATCH):
            received.clear()
            logits, y = logits_of(trial.run(batch)), batch[1]
            has_one_row_each = len(received) == 1 and received[0].shape[:-1] == y.shape
            if not has_one_row_each or logits.shape != (len(y), layer.out_features):
                return None
            counted = (y >= 0) & (y < logits.shape[1]) & task.passes.targets.counted(y)
            found.append((received[0][counted].float(), logits[counted], y[counted]))
    features, logits, y = map(torch.cat, zip(*found, strict=True))
    return (features, logits, y) if len(y) and logits.shape[1] > 1 else None

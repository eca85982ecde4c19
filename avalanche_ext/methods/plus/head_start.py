"""On a pretrained model, a new head starts as the nearest-mean classifier of the task's classes.

A random head sends random gradients into the first steps, which spoil the pretrained features.
"""

import math

import torch
from torch import Tensor, nn

from avalanche_ext.engine.new_classes import linear_head, through_head
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.inspection.roles import Role
from avalanche_ext.methods.plus.related import MIN_SKILL, kappa

# At a class's mean, its logit leads the others by about this much. A larger lead would leave nothing to learn.
MARGIN = 6
ABSENT_LOGIT = -12
HALVINGS = 6


class HeadFromMeans(Part):
    """It leaves a head alone that predicts the labels already, or that is not one linear layer with a bias."""

    def choose_start(self, task: CurrentTask) -> None:
        names, head = task.names(Role.HEAD), linear_head(task)
        if not (task.pretrained and head and len(names) == 2) or task.returning:
            return
        if (seen := through_head(task, head)) is None or _predicts(task.known_columns, *seen[1:]):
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
            task.known_columns = []


def _predicts(known: list[int], logits: Tensor, y: Tensor) -> bool:
    """Rows that were trained on these labels are judged on those alone, and need no more proof than beating chance."""
    columns = y.new_tensor(known)
    if len(known) < 2 or not (is_known := torch.isin(y, columns)).any():
        return kappa(logits, y) > MIN_SKILL
    accuracy = float((columns[logits[:, known].argmax(1)] == y)[is_known].float().mean())
    return accuracy > MIN_SKILL + (1 - MIN_SKILL) / len(known)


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

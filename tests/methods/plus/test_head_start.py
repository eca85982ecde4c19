"""On a pretrained model, a new head starts from the class means."""

import math

import pytest
import torch
from torch import nn

from avalanche_ext import OSNPlus, STILPlus
from avalanche_ext.methods.plus.head_start import MARGIN
from avalanche_ext.parts import Part
from tests.helpers import Headed, blobs, dataset, stream, trained


class Start(Part):
    """Notes the logits with which each task starts."""

    def __init__(self, x):
        self.x, self.logits = x, []

    def begin(self, task):
        self.logits.append(task.trial().run([self.x]))


def starting_logits(kind, model, x, y, inputs=None, **options):
    start = Start(x if inputs is None else inputs)
    trained(kind, stream(dataset(x, y, 0)), model, extra_parts=[start], **{"pretrained": True} | options)
    return start.logits[0]


def body():
    return nn.Sequential(nn.Linear(12, 16), nn.Tanh())


@pytest.mark.parametrize("kind", [STILPlus, OSNPlus])
@pytest.mark.parametrize("head", [lambda b: nn.Sequential(b, nn.Linear(16, 40)), lambda b: Headed(b, 16)])
def test_the_first_predictions_are_those_of_the_nearest_mean(kind, head):
    (x, y), features = blobs(0, 300, classes=10, first_class=2, noise=2), body()
    with torch.no_grad():
        rows = features(x)
    nearest = 2 + torch.cdist(rows, torch.stack([rows[y == label].mean(0) for label in range(2, 12)])).argmin(1)
    assert torch.equal(starting_logits(kind, head(features), x, y).argmax(1), nearest)


@pytest.mark.parametrize("options", [{"pretrained": False}, {"head_from_means": False}])
def test_it_can_be_switched_off_and_leaves_a_random_model_alone(options):
    (x, y), model = blobs(0), nn.Sequential(body(), nn.Linear(16, 3))
    before = model(x).detach()
    torch.testing.assert_close(starting_logits(STILPlus, model, x, y, **options), before)


def test_a_head_that_predicts_the_labels_already_is_kept():
    x, model = torch.randn(300, 12), nn.Sequential(body(), nn.Linear(16, 3))
    before = model(x).detach()
    torch.testing.assert_close(starting_logits(STILPlus, model, x, before.argmax(1)), before)


def two_classes(count, gap):
    y = torch.arange(count) % 2
    return torch.randn(count, 64) + gap * y[:, None], y


def logits_from_means(x, y, inputs):
    """The features are the inputs themselves, and the model's own head predicts nothing."""
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2))
    nn.init.eye_(model[0].weight)
    nn.init.zeros_(model[1].weight)
    return starting_logits(STILPlus, model, x, y, inputs)


def test_where_classes_overlap_the_head_starts_better_than_guessing_on_new_samples():
    (x, y), (new_x, new_y) = two_classes(80, gap=0.2), two_classes(2000, gap=0.2)
    logits = logits_from_means(x, y, new_x)
    assert nn.functional.cross_entropy(logits, new_y) < math.log(2)
    nearest = torch.cdist(new_x, torch.stack([x[y == 0].mean(0), x[y == 1].mean(0)])).argmin(1)
    assert torch.equal(logits.argmax(1), nearest)


@pytest.mark.parametrize("count", [2, 3, 4, 80])
def test_classes_that_lie_apart_keep_the_whole_margin_from_one_sample_on(count):
    x, y = two_classes(count, gap=2)
    logits = logits_from_means(x, y, x[y == 0].mean(0, keepdim=True))[0]
    # Two means are twice as far from each other as from their centre, which doubles the margin.
    assert float(logits[0] - logits[1]) == pytest.approx(2 * MARGIN, rel=1e-3)

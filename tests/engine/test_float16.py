"""Loss scaling under float16 autocast, which a CPU can run too."""

import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from torch import nn

from avalanche_ext import ONE, WSN
from avalanche_ext.engine import scaling
from avalanche_ext.methods.one import ONEPlugin
from avalanche_ext.methods.osn.masks import Subnetworks
from tests.helpers import ALL, EXACT, accuracy, blob_stream, build, data_of, part_of, small_model


@pytest.mark.parametrize("kind", ALL)
def test_tasks_are_learnt_although_the_first_steps_overflow(kind, monkeypatch):
    monkeypatch.setattr(scaling, "FIRST_SCALE", 2.0**24)
    strategy, (first, second) = build(kind, train_epochs=10), blob_stream((0, 1))
    with torch.autocast("cpu", torch.float16):
        strategy.train(first)
        before = strategy.predict(x := data_of(first)[0], 0)
        strategy.train(second)
        assert kind not in EXACT or torch.equal(strategy.predict(x, 0), before)
    assert strategy._runner.scaling._scaler.get_scale() < 2**24
    assert min(accuracy(strategy, first, 0), accuracy(strategy, second, 1)) > 0.9


@pytest.mark.parametrize("as_plugin", [False, True])
def test_small_gradients_survive_and_plugins_see_their_true_size(as_plugin):
    class Watch(SupervisedPlugin):
        def after_backward(self, strategy, **kwargs):
            norms.append(float(strategy.model[0].weight.grad.norm()))

    norms = []
    for is_half in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(12, 3))
        given = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "train_mb_size": 64}
        given |= {"criterion": lambda *pair: 1e-6 * nn.functional.cross_entropy(*pair), "evaluator": None}
        strategy = Naive(plugins=[ONEPlugin(), Watch()], **given) if as_plugin else ONE(plugins=[Watch()], **given)
        with torch.autocast("cpu", torch.float16, is_half):
            strategy.train(blob_stream()[0])
    assert norms[1] == pytest.approx(norms[0], rel=0.02)


def test_a_skipped_step_does_not_reach_the_scores(monkeypatch):
    class Watch(SupervisedPlugin):
        def after_update(self, strategy, **kwargs):
            pulls.extend(
                bool(weight._summed_gradient.any()) for weight in part_of(strategy, Subnetworks).weights.values()
            )

    monkeypatch.setattr(scaling, "FIRST_SCALE", 2.0**60)
    pulls = []
    with torch.autocast("cpu", torch.float16):
        build(WSN, small_model(), plugins=[Watch()]).train(blob_stream()[0])
    assert pulls and not any(pulls)

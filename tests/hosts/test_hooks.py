"""Each method does its work in the hooks that the manual names."""

import pytest
import torch
from avalanche.core import SupervisedPlugin
from torch import nn

from avalanche_ext import ONE, OSN, STIL
from avalanche_ext.hosts.hooks import StoreTask
from avalanche_ext.plugins import OSNPlugin, STILPlugin
from tests.helpers import ALL, blob_stream, build, data_of, store_of, trained

pytestmark = pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning")


def test_osn_moves_no_shared_weight_unless_before_backward_has_set_up_its_projection(monkeypatch):
    def movement():
        strategy = trained(OSN, [first], shared_fraction=1, energy=0.5, rho=0, mixup_weight=0)
        before = store_of(strategy)
        strategy.train(second)
        change = store_of(strategy).shared["body.0.weight"] - before.shared["body.0.weight"]
        return float(change[before.masks.union("body.0.weight")].abs().max())

    first, second = blob_stream((0, 1))
    assert movement() > 0.01
    monkeypatch.setattr(OSNPlugin, "before_backward", SupervisedPlugin.before_backward)
    assert movement() == 0


def test_stils_gradient_is_projected_in_the_backward_pass_only_after_before_backward(monkeypatch):
    def leak():
        leaks, model = [], nn.Sequential(nn.Linear(400, 200), nn.ReLU(), nn.Linear(200, 3))
        strategy = trained(STIL, [first], model, energy=1, top_k=0, train_epochs=1, optimizer=sgd)
        model[0].weight.register_hook(
            lambda gradient: leaks.append(float((gradient @ data_of(first)[0].T).abs().max()))
        )
        strategy.train(second)
        return max(leaks)

    def sgd(parameters):
        return torch.optim.SGD(parameters, 0.01)

    first, second = blob_stream((0, 1), shape=(400,))
    assert leak() < 1e-4
    monkeypatch.setattr(STILPlugin, "before_backward", SupervisedPlugin.before_backward)
    assert leak() > 0.1


@pytest.mark.parametrize("kind", [STIL, OSN])
def test_bases_and_coded_masks_are_made_in_the_last_after_training_exp(kind, monkeypatch):
    def watched(self, strategy, hook=StoreTask.after_training_exp, **kwargs):
        seen.append(
            (
                strategy.plugins[-1] is self,
                dict(strategy.method._engine.finished.store.masks.shapes),
                strategy.method._parts.states(),
            )
        )
        hook(self, strategy, **kwargs)
        seen.append(strategy.method.fullness())

    seen = []
    monkeypatch.setattr(StoreTask, "after_training_exp", watched)
    strategy = build(kind)
    plugins = list(strategy.plugins)
    strategy.train(blob_stream([0]))
    (is_last, masks, states), fullness = seen
    assert is_last and not masks and not states.get("Bases", {}).get("bases")
    assert fullness["body.0.weight"] > 0 and strategy.plugins == plugins


@pytest.mark.parametrize("kind", ALL)
def test_our_strategies_patch_none_of_their_methods(kind):
    strategy = trained(kind, experiences := blob_stream([0]), train_epochs=1)
    strategy.eval(experiences)
    assert not [name for name in vars(strategy) if callable(getattr(kind, name, None)) and name != "plugin_type"]


def test_a_subclass_that_changes_the_weights_after_the_plugins_hooks_is_told():
    class Late(ONE):
        def _after_training_exp(self, **kwargs):
            super()._after_training_exp(**kwargs)
            with torch.no_grad():
                self.model.body[0].weight.mul_(2)

    with pytest.warns(UserWarning, match="changed after the task had been stored"):
        trained(Late, blob_stream([0]))

"""Each method does its work in the hooks that the manual names."""

from functools import partial

import pytest
import torch
from avalanche.core import SupervisedPlugin
from torch import nn

from avalanche_ext import GPM, ONE, OSN, STIL
from tests.helpers import ALL, blob_stream, data_of, store_of, trained

pytestmark = pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning")


@pytest.mark.parametrize("optimizer", [partial(torch.optim.SGD, lr=0.1), partial(torch.optim.Adam, lr=0.01)])
@pytest.mark.parametrize("kind", [STIL, GPM, OSN])
def test_without_before_backward_the_steps_leave_the_null_space(kind, optimizer, monkeypatch):
    def leak():
        model = nn.Sequential(nn.Linear(100, 16), nn.ReLU(), nn.Linear(16, 3))
        options = {"shared_fraction": 1, "density": 1} if kind is OSN else {}
        strategy = trained(kind, [first], model, optimizer=optimizer, energy=1, **options)
        before = store_of(strategy).shared["0.weight"]
        strategy.train(second)
        return float(((store_of(strategy).shared["0.weight"] - before) @ data_of(first)[0].T).abs().max())

    first, second = blob_stream((0, 1), shape=(100,))
    assert leak() < 1e-3
    monkeypatch.setattr(kind.plugin_type, "before_backward", SupervisedPlugin.before_backward)
    assert leak() > 0.05


@pytest.mark.parametrize("kind", [STIL, OSN])
def test_bases_and_coded_masks_are_made_in_the_methods_after_training_exp_which_comes_last(kind, monkeypatch):
    def watched(self, strategy, hook=kind.plugin_type.after_training_exp, **kwargs):
        assert strategy.clock.train_exp_counter == 1 and not self._finished.store.masks.shapes
        assert not self._parts.states().get("Bases", {}).get("bases")
        hook(self, strategy, **kwargs)
        seen.append(
            {name: share for part in self._parts for name, share in part.fullness(self._finished.store).items()}
        )

    seen = []
    monkeypatch.setattr(kind.plugin_type, "after_training_exp", watched)
    trained(kind, blob_stream([0]))
    assert seen[0]["body.0.weight"] > 0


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

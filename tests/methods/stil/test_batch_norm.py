"""STIL's refresh_statistics."""

import pytest
import torch
from torch import nn

from avalanche_ext import STIL
from avalanche_ext.errors import InputError
from tests.helpers import Headed, blob_stream, build, data_of, same_predictions, store_of, trained
from tests.helpers.architectures import BODIES

pytestmark = pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning")

# Little is protected, so that the first layer drifts.
DRIFTING = {"energy": 0.5, "train_epochs": 5, "eval_mb_size": 100}


def first_norm(strategy, task):
    layers = list(strategy.export(task).modules())
    return (next(layer for layer in layers if isinstance(layer, kind)) for kind in (nn.Linear, nn.BatchNorm1d))


@pytest.mark.parametrize("samples", [64, 201])
@pytest.mark.parametrize("refresh", [True, False])
def test_old_statistics_fit_the_drifted_weights_only_if_refreshed(refresh, samples):
    tasks = blob_stream(samples=samples)
    strategy = trained(STIL, tasks, refresh_statistics=refresh, **DRIFTING)
    for task in (0, 1):
        linear, norm = first_norm(strategy, task)
        seen = linear(data_of(tasks[task])[0])
        assert torch.allclose(norm.running_mean, seen.mean(0), atol=1e-4) == refresh
        assert torch.allclose(norm.running_var, seen.var(0), rtol=0.05) == refresh


def test_refreshing_changes_neither_training_nor_the_model():
    plain, refreshed = (trained(STIL, blob_stream(), refresh_statistics=on, **DRIFTING) for on in (False, True))
    assert same_predictions(plain, refreshed, [2])
    assert not same_predictions(plain, refreshed, [0])
    assert refreshed.model.body[1].momentum == plain.model.body[1].momentum
    torch.testing.assert_close(refreshed.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


def test_a_norm_layer_that_the_model_keeps_in_evaluation_mode_is_left_alone():
    class Fixed(nn.BatchNorm1d):
        def train(self, mode=True):
            return super().train(False)

    model = Headed(nn.Sequential(nn.Linear(12, 24), Fixed(24), nn.ReLU()), 24)
    model.body[1].running_mean.fill_(0.25)
    strategy = trained(STIL, blob_stream(), model, refresh_statistics=True)
    assert store_of(strategy).values(0)["body.1.running_mean"].eq(0.25).all()


def test_a_loaded_strategy_refreshes_as_one_that_never_stopped(tmp_path):
    *early, last = blob_stream()
    whole = trained(STIL, early, refresh_statistics=True)
    whole.save(tmp_path / "state")
    resumed = build(STIL, refresh_statistics=True)
    resumed.load(tmp_path / "state")
    for strategy in (whole, resumed):
        strategy.train(last)
    assert same_predictions(whole, resumed, [0, 1, 2])


def test_refreshing_needs_kept_samples():
    with pytest.raises(InputError, match="kept_samples must be above 0"):
        build(STIL, refresh_statistics=True, kept_samples=0)


@pytest.mark.parametrize("body", BODIES)
def test_only_running_statistics_are_refreshed_in_any_model(body):
    views = []
    for refresh in (False, True):
        torch.manual_seed(0)
        features, shape = BODIES[body]()
        tasks = blob_stream((0, 1), shape=shape)
        strategy = trained(STIL, tasks, Headed(features, 16), refresh_statistics=refresh, train_epochs=1)
        views.append(store_of(strategy).values(0))
    plain, refreshed = views
    changed = {name for name in plain if not torch.equal(plain[name], refreshed[name])}
    assert changed == {name for name in plain if name.endswith(("running_mean", "running_var"))}

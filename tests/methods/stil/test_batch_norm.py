"""Batch norm's running statistics fit the weights: when a task is stored, and after later tasks have moved them."""

import pytest
import torch
from torch import nn

from avalanche_ext import GPM, STIL
from avalanche_ext.methods.stil.batch_norm import RefreshStatistics
from tests.helpers import (
    APPROXIMATE,
    EXACT,
    Headed,
    blob_stream,
    blobs,
    build,
    data_of,
    dataset,
    part_of,
    same_predictions,
    store_of,
    stream,
    trained,
)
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


def far_from_centred(samples):
    parts = [blobs(seed, samples) for seed in range(3)]
    return stream(*(dataset(x + 6, y, label) for label, (x, y) in enumerate(parts)))


def misfit(strategy, experience, task):
    """The mean distance of the stored means and deviations from those of the task's inputs, in deviations."""
    linear, norm = first_norm(strategy, task)
    deviation, mean = torch.std_mean(linear(data_of(experience)[0]).detach(), 0)
    return float((((norm.running_mean - mean).abs() + (norm.running_var.sqrt() - deviation).abs()) / deviation).mean())


@pytest.mark.parametrize("kind", [*EXACT, *APPROXIMATE])
def test_a_stored_task_s_statistics_fit_its_final_weights(kind):
    strategy = build(kind, train_epochs=1)
    for task, experience in enumerate(far_from_centred(64)):
        strategy.train(experience)
        assert misfit(strategy, experience, task) < 0.05


@pytest.mark.parametrize(("kind", "options"), [(GPM, {}), (STIL, {"kept_samples": 0})])
def test_old_statistics_follow_the_weights_without_a_kept_sample(kind, options, monkeypatch):
    tasks = far_from_centred(400)
    strategy = trained(kind, tasks, **DRIFTING, centred=False, **options)
    assert misfit(strategy, tasks[0], 0) < 0.08
    probes = part_of(strategy, RefreshStatistics).state["probes"][0]
    assert torch.cdist(probes, data_of(tasks[0])[0]).min() > 0.5
    strategy.forget(0)
    assert list(part_of(strategy, RefreshStatistics).state["probes"]) == [1, 2]
    monkeypatch.setattr(RefreshStatistics, "after_storing", lambda *_: None)
    assert misfit(trained(kind, tasks, **DRIFTING, centred=False, **options), tasks[0], 0) > 0.2


@pytest.mark.parametrize("body", BODIES)
def test_only_running_statistics_are_refreshed_in_any_model(body):
    views = []
    for refresh in (False, True):
        torch.manual_seed(0)
        features, shape = BODIES[body]()
        tasks = blob_stream((0, 1), shape=shape)
        strategy = trained(STIL, tasks, Headed(features, 16), refresh_statistics=refresh, train_epochs=1, energy=0.5)
        views.append(store_of(strategy).values(0))
    plain, refreshed = views
    changed = {name for name in plain if not torch.equal(plain[name], refreshed[name])}
    assert changed == {name for name in plain if name.endswith(("running_mean", "running_var"))}

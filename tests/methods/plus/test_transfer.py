"""STILPlus between tasks that are related, and between those that only look so."""

import pytest
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.models import IncrementalClassifier
from torch import nn

from avalanche_ext import STILPlus
from avalanche_ext.core import palette
from avalanche_ext.core.tree import stored_bytes
from avalanche_ext.engine import checks
from avalanche_ext.methods.plus import backward_transfer, rounded_changes
from avalanche_ext.methods.plus.starts import RIDGE, probe_error
from tests.helpers import (
    RELATED,
    accuracy,
    blobs,
    build,
    data_of,
    dataset,
    families,
    same_predictions,
    store_of,
    stream,
    trained,
    wide_model,
)


def transferring(**options):
    return build(STILPlus, wide_model(), **{"backward_transfer": True, "train_epochs": 8} | options)


def writers(*sizes):
    """One problem, with each task's inputs shifted its own way. Returns the tasks, and a test set for each."""
    x, y = blobs(1, **RELATED | {"samples": 600 * len(sizes), "noise": 2})
    shifts = torch.randn(len(sizes), 100, generator=torch.Generator().manual_seed(0)) / 2
    parts = list(enumerate(zip(x.split(600), y.split(600), shifts, sizes, strict=True)))
    train = [dataset(x[:size] + shift, y[:size], task) for task, (x, y, shift, size) in parts]
    return stream(*train), stream(*(dataset(x[300:] + shift, y[300:], task) for task, (x, y, shift, _) in parts))


def test_tasks_of_other_distributions_are_related_if_they_predict_each_other():
    train, test = writers(200, 100, 4)
    strategy = trained(STILPlus, train, one_head(), train_epochs=8)
    assert [strategy.similar_tasks(task)["0"] for task in (1, 2)] == [[0], [0, 1]]
    assert accuracy(strategy, test[2], 2) > 0.6  # from four samples of twelve classes


def test_the_same_inputs_under_other_labels_are_not_related():
    first, second, test = families(1, 1)
    x, y = data_of(second)
    strategy = trained(STILPlus, [first], backward_transfer=True)
    before = strategy.predict(x, 0)
    strategy.train(swapped := stream(dataset(x, (y + 1) % 3, 1)))
    assert torch.equal(strategy.predict(x, 0), before)
    assert min(accuracy(strategy, test, 0), accuracy(strategy, swapped[0], 1)) > 0.95


def test_a_task_keeps_its_parents_classes_without_any_samples():
    def accuracy_on_all_classes(blend):
        (first, second), test = writers(300, 300)
        x, y = data_of(second)
        strategy = trained(STILPlus, [first], one_head(), train_epochs=20, blend=blend)
        kept = strategy.training_bytes() - strategy.inference_bytes()
        strategy.train(stream(dataset(x[y < 4], y[y < 4], 1)))
        assert strategy.training_bytes() - strategy.inference_bytes() == kept
        return accuracy(strategy, test[1], 1)

    assert accuracy_on_all_classes(True) > accuracy_on_all_classes(False) + 0.03


def one_head(head=None):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(100, 24), nn.ReLU(), head or nn.Linear(24, 12))


@pytest.mark.parametrize("model", [wide_model, one_head, lambda: one_head(IncrementalClassifier(24))])
def test_backward_transfer_helps_a_small_task_and_touches_no_other(model):
    train, test = writers(48, 48, 100, 100)
    stranger = stream(dataset(*blobs(2, **RELATED), 9))[0]
    strategy = trained(STILPlus, [train[0], stranger], model(), backward_transfer=True, train_epochs=8)
    x = data_of(stranger)[0]
    before, logits = accuracy(strategy, test[0], 0), strategy.predict(x, 9)
    strategy.train(train[1:])
    assert accuracy(strategy, test[0], 0) > before + 0.08
    assert torch.equal(strategy.predict(x, 9), logits)


@pytest.mark.parametrize("samples", [200, 600], ids=["judged by kept samples", "by held-out ones"])
def test_backward_transfer_refuses_a_related_network_that_is_worse(samples):
    x, y = blobs(1, 2 * samples, classes=6)
    partly_swapped = torch.where(y < 3, y, 3 + (y + 1) % 3)
    first, second = stream(dataset(x[:samples], y[:samples], 0), dataset(x[samples:], partly_swapped[samples:], 1))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 6))
    strategy = trained(STILPlus, [first, second], model, backward_transfer=True, blend=False, train_epochs=20)
    assert accuracy(strategy, first, 0) > 0.95 and accuracy(strategy, second, 1) > 0.9


@pytest.mark.parametrize(
    ("parent_samples", "wrong_labels", "worse_share"), [(2000, 100, 1.0), (48, 0, 0.4)], ids=["overfits", "gains"]
)
def test_a_related_task_keeps_the_share_of_its_change_that_serves_it(
    parent_samples, wrong_labels, worse_share, monkeypatch
):
    x, y = blobs(1, **RELATED | {"samples": 3000, "noise": 2})
    noisy = torch.where(torch.arange(300) < wrong_labels, y[1:301], y[:300])
    benchmark = benchmark_from_datasets(
        train=[dataset(x[-parent_samples:], y[-parent_samples:], 0), dataset(x[:300], noisy, 1)],
        validation=[dataset(x[300:500], y[300:500], task) for task in (0, 1)],
    )

    def loss_on_test_data():
        strategy = build(STILPlus, one_head(), backward_transfer=True, train_epochs=8, train_mb_size=64)
        strategy.train(benchmark.train_stream, eval_streams=[benchmark.validation_stream])
        assert strategy.similar_tasks(1)["0"] == [0]
        return nn.functional.cross_entropy(strategy.predict(x[500:1000], 1), y[500:1000])

    chosen = loss_on_test_data()
    monkeypatch.setattr(backward_transfer, "KEPT_SHARES", (worse_share,))
    assert chosen < loss_on_test_data() / 2


def test_pixels_are_kept_exactly_in_a_byte_each_however_they_were_scaled():
    pixels = (torch.randint(256, (50, 784)) / 255 - 0.13) / 0.31
    batch = [{"pixels": pixels, "noise": torch.randn(50, 3)}, torch.arange(50)]
    packed = palette.pack(batch)
    torch.testing.assert_close(palette.unpack(packed), batch, rtol=0, atol=0)
    assert stored_bytes(packed) < 1.1 * pixels.numel()


@pytest.mark.parametrize("levels", [256, 700])
def test_smooth_images_are_kept_exactly_in_about_half_a_byte_a_pixel(levels):
    pixels = torch.randint(-2, 3, (50, 784)).cumsum(1).add_(torch.randint(levels, (50, 1))).remainder_(levels) / levels
    packed = palette.pack(pixels)
    assert torch.equal(palette.unpack(packed), pixels) and stored_bytes(packed) < 0.6 * pixels.numel()


def test_backward_transfer_is_saved_loaded_and_undone(tmp_path, monkeypatch):
    *early, last, test = families(1, 1, 1, **RELATED)
    strategy, resumed, x = transferring(), transferring(), data_of(test)[0]
    strategy.train(early)
    strategy.save(tmp_path / "state")
    resumed.load(tmp_path / "state")
    before = strategy.predict(x, 0), strategy.training_bytes()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(checks, "warn_if_dead", lambda _: 1 / 0)  # just after the old tasks have adopted
        strategy.train(last)
    assert torch.equal(strategy.predict(x, 0), before[0]) and strategy.training_bytes() == before[1]
    for each in (strategy, resumed):
        each.train(last)
    assert not torch.equal(strategy.predict(x, 0), before[0])
    assert same_predictions(strategy, resumed, range(3), (100,))


@pytest.mark.parametrize("width", [4, 40])
def test_probe_error_is_leave_one_out_ridge(width):
    from sklearn.linear_model import RidgeCV

    x, y = torch.randn(20, width).double(), torch.arange(20) % 3
    targets, centred = nn.functional.one_hot(y).double(), x - x.mean(0)
    ridge = RidgeCV([RIDGE], store_cv_results=True).fit(centred / centred.square().sum(1).mean().sqrt(), targets)
    assert probe_error(x, y) == pytest.approx(
        ridge.cv_results_.sum() / float((targets - targets.mean(0)).square().sum())
    )


@pytest.mark.parametrize(("task_bytes", "longest"), [(None, 3), (2000, 6)])
def test_a_chain_of_changes_starts_again_unless_the_budget_is_set(task_bytes, longest, monkeypatch):
    monkeypatch.setattr(rounded_changes, "MAX_CHAIN", 3)
    *tasks, test = families(*[0] * 6)
    strategy = trained(STILPlus, tasks, task_bytes=task_bytes)
    chains = [rounded_changes._chain(kept["body.0.weight"]) for kept in store_of(strategy).tasks.values()]
    assert max(map(len, chains)) == longest
    assert min(accuracy(strategy, test, task) for task in range(6)) > 0.95


@pytest.mark.parametrize(("task_bytes", "warns"), [(600, True), (4000, False)])
def test_a_budget_that_costs_accuracy_is_reported(task_bytes, warns, recwarn):
    trained(STILPlus, families(0, **RELATED)[:1], wide_model(), task_bytes=task_bytes)
    assert any("has lowered its training accuracy" in str(warning.message) for warning in recwarn) == warns

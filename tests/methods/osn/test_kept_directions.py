"""A finished OSN task keeps its outputs along its strongest input directions."""

import pytest
import torch
from avalanche.core import SupervisedPlugin
from torch import nn
from transformers.pytorch_utils import Conv1D

from avalanche_ext import OSN, load
from tests.helpers import blob_stream, build, data_of, same_predictions, small_model, store_of, trained

pytestmark = pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning")

# Nothing but the kept directions protects a task here, and the three classes' centres span nearly all of its inputs.
UNPROTECTED = {"shared_fraction": 1.0, "energy": None, "rho": 0, "mixup_weight": 0, "train_epochs": 8}
BODIES = {
    "dense": (lambda: [nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 16)], (12,)),
    "transposed": (lambda: [Conv1D(32, 12), nn.ReLU(), Conv1D(16, 32)], (12,)),
    "grouped": (lambda: [nn.Conv1d(4, 8, 3, groups=2), nn.ReLU(), nn.Flatten(), nn.Linear(32, 16)], (4, 6)),
}


def model_of(body):
    torch.manual_seed(0)
    return nn.Sequential(*BODIES[body][0](), nn.ReLU(), nn.Linear(16, 3))


def drift(strategy, first, later):
    x = data_of(first)[0]
    before = strategy.predict(x, 0)
    strategy.train(later)
    return float((strategy.predict(x, 0) - before).norm() / before.norm())


@pytest.mark.parametrize("body", BODIES)
def test_later_tasks_hardly_reach_a_task_with_kept_directions(body):
    first, *later = blob_stream(shape=BODIES[body][1], noise=0.02)
    kept, printed = (
        drift(trained(OSN, [first], model_of(body), kept_directions=count, **UNPROTECTED), first, later)
        for count in (6, 0)
    )
    assert 0 < kept < 0.02 and printed > 0.2


def test_the_weight_that_a_task_reads_by_hand():
    first, second = blob_stream((0, 1))
    strategy = trained(OSN, [first], model_of("dense"), kept_directions=2, **UNPROTECTED)
    learnt, U = strategy.export(0)[0].weight.detach(), torch.linalg.svd(data_of(first)[0]).Vh[:2].T
    strategy.train(second)
    moved = store_of(strategy).shared["0.weight"] * (learnt != 0)
    expected = moved + (learnt @ U - moved @ U) @ U.T
    assert (expected - moved).abs().max() > 0.05
    torch.testing.assert_close(strategy.export(0)[0].weight, expected, rtol=0, atol=3e-3)


def test_they_change_no_step_and_no_logit_of_the_latest_task():
    kept, printed = (trained(OSN, blob_stream(), kept_directions=count) for count in (16, 0))
    torch.testing.assert_close(store_of(kept).shared, store_of(printed).shared, rtol=0, atol=0)
    assert same_predictions(kept, printed, [2]) and not same_predictions(kept, printed, [0])


def test_they_are_counted_in_bytes_and_removed_by_forget():
    kept, printed = (trained(OSN, blob_stream(), kept_directions=count) for count in (4, 0))
    per_task = 4 * ((12 + 2 * 32) + (32 + 2 * 24))  # A direction has a byte per input, and two per output.
    for tasks in (3, 2):
        assert kept.inference_bytes() - printed.inference_bytes() == tasks * per_task
        assert kept.training_bytes() - printed.training_bytes() == tasks * per_task
        before = kept.predict(x := torch.randn(5, 12), 0)
        for strategy in (kept, printed):
            strategy.forget(tasks - 1)
        assert torch.equal(kept.predict(x, 0), before)


def test_a_layer_keeps_no_more_directions_than_its_inputs_span():
    def size(count):
        return trained(OSN, blob_stream([0], noise=0), model_of("dense"), kept_directions=count).inference_bytes()

    assert size(2) < size(3) == size(1000)


def test_a_returning_task_goes_on_from_its_corrected_weights():
    class SeeFirstStep(SupervisedPlugin):
        def before_training_epoch(self, strategy, **kwargs):
            if strategy.clock.train_exp_epochs == 0:
                self.logits = strategy.model(x).detach()

    first, second = blob_stream((0, 1), noise=0.02)
    x, seen = data_of(first)[0], SeeFirstStep()
    strategy = trained(OSN, [first, second], model_of("dense"), plugins=[seen], score_lr=0, **UNPROTECTED)
    before, shared = strategy.predict(x, 0), store_of(strategy).shared
    strategy.optimizer.param_groups[0]["lr"] = 0
    strategy.train(first)
    torch.testing.assert_close(seen.logits, before, rtol=0, atol=1e-4)
    torch.testing.assert_close(strategy.predict(x, 0), before, rtol=0, atol=0.02)
    torch.testing.assert_close(store_of(strategy).shared, shared, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*keeps its own arguments")
def test_tasks_that_were_saved_without_directions_get_some_before_the_next_task(tmp_path):
    first, second, third = blob_stream(noise=0.02)
    options, drifts = UNPROTECTED | {"energy": 0.5}, []
    trained(OSN, [first, second], model_of("dense"), kept_directions=0, **options).save(tmp_path / "state")
    for count in (4, 0):
        strategy = build(OSN, model_of("dense"), kept_directions=count, **options)
        strategy.load(tmp_path / "state")
        drifts.append(drift(strategy, first, third))
    assert drifts[0] < drifts[1] / 5


def test_a_served_task_is_corrected_too(tmp_path):
    strategy, x = trained(OSN, blob_stream()), torch.randn(5, 12)
    strategy.save(tmp_path / "state", inference_only=True)
    assert torch.equal(load(tmp_path / "state", small_model())(x, 0), strategy.predict(x, 0))

"""What is particular to the rivals, beyond their references."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_ext import CUBER, GPM, SGP, TRGP, SupSup
from avalanche_ext.core.null_space import NullSpace
from avalanche_ext.errors import InputError
from avalanche_ext.methods.stil import fast_projection, projection
from avalanche_ext.parts import Bases, Constraint
from avalanche_ext.rivals.sgp import ScaledSteps, SGPPlugin
from avalanche_ext.rivals.trgp import ScaledWeight
from tests.helpers import accuracy, blob_stream, blobs, build, part_of, small_model, store_of, trained

pytestmark = pytest.mark.filterwarnings("ignore::avalanche_ext.errors.NoRoomWarning")


def without_biases():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 8, bias=False), nn.ReLU(), nn.Linear(8, 6))


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.AdamW, lambda p, lr: torch.optim.SGD(p, lr, 0.9)])
def test_trgp_learns_in_a_full_layer_under_any_optimizer_and_keeps_that_to_itself(optimizer):
    first, second = blob_stream((0, 1), classes=6, samples=192, noise=1.0)
    options = {"optimizer": lambda parameters: optimizer(parameters, 0.02), "energy": 1.0, "train_epochs": 10}
    gpm, trgp = (trained(kind, [first], without_biases(), **options) for kind in (GPM, TRGP))
    shared = store_of(trgp).shared["0.weight"]
    for strategy in (gpm, trgp):
        strategy.train(second)
    assert accuracy(trgp, second, 1) > accuracy(gpm, second, 1) + 0.05
    torch.testing.assert_close(store_of(trgp).shared["0.weight"], shared, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [TRGP, CUBER])
@pytest.mark.parametrize("batch", [8, 96], ids=["through the inputs", "through the gradient"])
def test_under_sgd_the_shortcut_gives_the_steps_that_the_scalings_give(kind, batch, monkeypatch):
    def weights(min_work):
        monkeypatch.setattr(fast_projection, "MIN_WORK", min_work)
        monkeypatch.setattr(projection, "BITS_PER_WEIGHT", 16)
        torch.manual_seed(0)
        options = {"optimizer": lambda parameters: torch.optim.SGD(parameters, 0.02, 0.9), "train_mb_size": batch}
        strategy = trained(kind, blob_stream((0, 1, 2)), small_model(), energy=0.8, min_projection=0, **options)
        return store_of(strategy).values(2)

    calls, plain = [], ScaledWeight.extra_factors
    monkeypatch.setattr(ScaledWeight, "extra_factors", lambda *given: calls.append(1) or plain(*given))
    slow = weights(10**9)
    assert not calls
    torch.testing.assert_close(weights(0), slow, atol=2e-4, rtol=0)
    assert calls or kind is CUBER


@pytest.mark.parametrize("kind", [TRGP, CUBER, SGP])
def test_two_optimizers_that_share_a_step_give_what_one_gives(kind):
    def weights(split):
        torch.manual_seed(0)
        strategy = build(kind, small_model(heads=False))
        for task in range(2):
            x, y = blobs(task)
            with strategy.learning(TensorDataset(x, y), task, steps=10):
                parameters = list(strategy.model.parameters())
                optimizers = [torch.optim.Adam(part, 0.01) for part in (parameters[:split], parameters[split:]) if part]
                torch.manual_seed(task)
                for _ in range(10):
                    strategy.model.zero_grad()
                    nn.functional.cross_entropy(strategy.model(x), y).backward()
                    for optimizer in optimizers:
                        optimizer.step()
        return store_of(strategy).values(1)

    torch.testing.assert_close(weights(2), weights(0))


@pytest.mark.parametrize("kind", [TRGP, SGP])
def test_a_forgotten_task_no_longer_needs_any_direction(kind):
    strategy = trained(kind, blob_stream((0, 1, 2)), small_model(hidden=64), energy=0.8)
    before = part_of(strategy, Bases).needs("body.4.weight")
    strategy.forget(1)
    torch.testing.assert_close(part_of(strategy, Bases).needs("body.4.weight"), {0: before[0], 2: before[2]})


def test_supsup_stores_a_bit_a_weight_once_and_a_bit_a_weight_for_each_task():
    model = nn.Sequential(nn.Linear(12, 300, bias=False), nn.ReLU(), nn.Linear(300, 300, bias=False), nn.ReLU())
    strategy = trained(SupSup, blob_stream((0, 1, 2)), model.append(nn.Linear(300, 3)), train_epochs=1)
    assert strategy.inference_bytes() < 1.2 * (1 + 3) * 312 * 300 / 8 + 3 * 4 * 903


def test_a_direction_may_be_closed_in_one_group_of_a_convolution_and_damped_in_another():
    needs = {0: torch.tensor([[0.8, 0.1], [0.2, 0.1]]), 1: torch.tensor([[0.7, 0.1], [0.2, 0.1]])}
    bases = SGPPlugin().projection()[0]
    bases.state = {"bases": {"w": [torch.eye(3)[:, :2].repeat(2, 1, 1)]}, "tasks": [0], "needs": {"w": needs}}
    constraint = ScaledSteps(bases).constraint(None, "w")
    step = NullSpace(constraint.closed, False, constraint.damped, constraint.damping).project(torch.ones(2, 3))
    torch.testing.assert_close(step, torch.tensor([[0, 0.8, 1], [0.6, 0.8, 1]]))
    with pytest.raises(InputError, match="from 0 to 1"):
        Constraint(constraint.closed, constraint.damped, 1.5)

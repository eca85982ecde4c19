"""More correct data does not make the router worse, and a new domain is not mistaken for more of an old one."""

from functools import partial

import pytest
import torch
from torch import nn

from avalanche_ext import STILPlus
from avalanche_ext.core.class_pools import pooled
from avalanche_ext.core.discriminant import summarise
from tests.helpers import build

CLASSES = torch.arange(10)


@pytest.fixture
def draw():
    torch.manual_seed(1)
    centres, mix = 0.4 * torch.randn(10, 32), 1.5 * torch.randn(32, 32) / 32**0.5
    return lambda y: centres[y] + torch.randn(len(y), 32) @ mix


def accuracy_after(tasks, draw):
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10))
    options = {"infer_task": True, "router_size": 300, "train_epochs": 3, "train_mb_size": 32}
    strategy, truth = build(STILPlus, model, partial(torch.optim.Adam, lr=3e-3), **options), CLASSES.repeat(300)
    for y in tasks:
        strategy.learn(list(zip(draw(y), y.tolist(), strict=True)))
    return float((torch.tensor(strategy.classes())[strategy.predict(draw(truth)).argmax(1)] == truth).float().mean())


@pytest.mark.parametrize("strays", [1, 5])
def test_strays_from_other_tasks_classes_cost_next_to_nothing(strays, draw):
    disjoint = [own.repeat(100) for own in CLASSES.chunk(5)]
    blurry = [torch.cat([y, CLASSES.repeat(strays)]) for y in disjoint]
    assert accuracy_after(blurry, draw) > accuracy_after(disjoint, draw) - 0.04


@pytest.mark.parametrize("size", [2, 8])
def test_small_updates_from_the_same_distribution_do_no_harm(size, draw):
    first, updates = CLASSES.repeat(80), [torch.randint(10, (size,)) for _ in range(8)]
    assert accuracy_after([first, *updates], draw) > accuracy_after([first], draw) - 0.03


@pytest.mark.parametrize("shots", [1, 20])
def test_a_pool_has_the_mean_of_all_its_samples_and_leaves_out_another_domain(shots, draw):
    ys = [CLASSES.repeat(count) for count in (60, shots, shots)]
    xs = [draw(ys[0]), draw(ys[1]), draw(ys[2]) + 1]
    _, means, scatters, counts = zip(*(summarise([pair]) for pair in zip(xs, ys, strict=True)), strict=True)
    keys = [(task, label) for task in range(3) for label in range(10)]
    pools = pooled(sum(scatters), sum(map(len, ys)), torch.cat(means), sum(counts, []), keys)
    assert pools.places.tolist() == [*range(10), *range(20)] and pools.counts == [60 + shots] * 10 + [shots] * 10
    torch.testing.assert_close(pools.means[:10], torch.cat(xs[:2]).view(-1, 10, 32).mean(0))
    torch.testing.assert_close(pools.shares[::10], torch.tensor([60 / (60 + shots), shots / (60 + shots), 1]))

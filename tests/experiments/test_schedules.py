"""Annealing on a plateau."""

import pytest
import torch
from avalanche.core import SupervisedPlugin

from avalanche_ext import GPM, WSN
from avalanche_ext.experiments.planning import plan_runs
from avalanche_ext.experiments.schedules import PlateauSchedule
from avalanche_ext.experiments.settings import Job
from tests.helpers import dataset, stream, trained


@pytest.mark.parametrize("kind", [GPM, WSN])
def test_the_rate_falls_on_each_plateau_and_the_task_ends_on_its_best_weights(kind, monkeypatch):
    settings = {"schedule": "plateau", "lr": 0.01, "min_lr": 0.002, "plateau_epochs": 2}
    (run,) = plan_runs(Job(strategies=["gpm"], set=settings))
    losses, rates, biases = iter([3, 1, 2, 2, 2, 2, 2, 2] * 2), [], []
    monkeypatch.setattr(PlateauSchedule, "_loss", lambda *_: next(losses))

    class Record(SupervisedPlugin):
        def after_training_epoch(self, strategy, **kwargs):
            assert len(strategy.adapted_dataset) == 95
            rates.append(strategy.optimizer.param_groups[0]["lr"])
            biases.append(strategy.model.body[0].bias.detach().clone())

    tasks = stream(*(dataset(torch.randn(100, 12), torch.arange(100) % 3, label) for label in (0, 1)))
    strategy = trained(kind, tasks, plugins=[Record(), PlateauSchedule(run)], train_epochs=50)
    assert rates == ([0.01] * 4 + [0.005] * 2 + [0.0025] * 2) * 2
    assert torch.equal(strategy.model.body[0].bias, biases[9])

"""Avalanche's baselines, and that each fault we work round is really there."""

import numpy as np
import pytest
import qpsolvers
import torch
from avalanche import training
from avalanche.benchmarks import nc_benchmark
from avalanche.training.plugins import LwFPlugin
from scipy.optimize import minimize
from torch.utils.data import TensorDataset

from avalanche_ext.errors import DivergedError
from avalanche_ext.experiments.baselines import EWC, GEM, LeastSquaresGEMPlugin, LwF
from tests.helpers import blobs, small_model, trained


def benchmark():
    data = TensorDataset(*blobs(0, 240, classes=6))
    return nc_benchmark(data, data, 3, True, seed=0)


@pytest.mark.parametrize("margin", [0, 0.5])
@pytest.mark.parametrize("singular", [False, True])
def test_gems_projection_solves_its_quadratic_programme(margin, singular):
    plugin, gradient = LeastSquaresGEMPlugin(1, margin), torch.randn(20)
    plugin.G = torch.randn(4, 20) - gradient
    if singular:
        plugin.G[1] = plugin.G[0]
    memories, g = plugin.G.double().numpy(), gradient.double().numpy()
    gram = memories @ memories.T + 1e-3 * np.eye(4)
    best = minimize(lambda v: v @ gram @ v / 2 + memories @ g @ v, np.ones(4), bounds=[(margin, None)] * 4, tol=1e-14).x
    np.testing.assert_allclose(plugin.solve_quadprog(gradient), best @ memories + g, atol=1e-4)


def test_gem_runs_without_quadprog(monkeypatch):
    monkeypatch.delattr(qpsolvers, "solve_qp")
    solved, solve = [], LeastSquaresGEMPlugin.solve_quadprog
    monkeypatch.setattr(LeastSquaresGEMPlugin, "solve_quadprog", lambda *a: solved.append(1) or solve(*a))
    trained(GEM, benchmark().train_stream, small_model(False, classes=6), patterns_per_exp=16)
    assert solved


def test_lwf_with_one_head_distils_every_class_seen():
    def distilled(kind):
        model = small_model(False, classes=6)
        strategy = kind(
            model=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.1),
            criterion=torch.nn.CrossEntropyLoss(),
            alpha=1,
            temperature=2,
            train_mb_size=16,
            eval_mb_size=16,
            evaluator=None,
        )
        strategy.train(benchmark().train_stream)
        return len(next(p for p in strategy.plugins if isinstance(p, LwFPlugin)).lwf.prev_classes_by_task[0])

    assert (distilled(training.LwF), distilled(LwF)) == (2, 6)


def test_ewc_says_when_it_diverges():
    with pytest.raises(DivergedError, match="task 1.*penalty"):
        trained(EWC, benchmark().train_stream, ewc_lambda=1e30, optimizer=lambda p: torch.optim.SGD(p, 0.1))

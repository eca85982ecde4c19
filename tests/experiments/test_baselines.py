"""Avalanche's baselines, and that each fault we work round is really there."""

import numpy as np
import pytest
import qpsolvers
import torch
from avalanche import training
from avalanche.benchmarks import nc_benchmark
from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import LwFPlugin
from scipy.optimize import minimize
from torch.utils.data import TensorDataset

from avalanche_ext.errors import DivergedError
from avalanche_ext.evaluation import ContinualMetrics
from avalanche_ext.experiments.baselines import EWC, GEM, LeastSquaresGEMPlugin, LwF, Naive
from avalanche_ext.experiments.building import build_strategy
from avalanche_ext.experiments.planning import plan_runs
from avalanche_ext.experiments.run_data import build_stream
from avalanche_ext.experiments.settings import Job
from avalanche_ext.experiments.task_statistics import TaskStatistics
from avalanche_ext.streams import from_datasets
from tests.helpers import blobs, dataset, small_model, stream, trained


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


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "sgd"])
@pytest.mark.parametrize("model", ["mlp", "lenet5"])
def test_packnet_leaves_room_in_every_layer_and_changes_no_earlier_task(model, optimizer):
    settings = {"optimizer": optimizer, "weight_decay": 0.1, "width": 0.1}
    (run,) = plan_runs(Job(strategies=["packnet"], tasks=2, shots=[4], epochs=2, model=model, set=settings))
    strategy = build_strategy(run, stream := build_stream(run), ContinualMetrics())
    x, logits = torch.randn(3, 1, 8, 8), []
    for experience in stream.train:
        strategy.train(experience)
        logits.append(strategy.model.eval()(x, torch.zeros(3, dtype=torch.long)))
    owned = [
        (layer.task_index == 0).float().mean() for layer in strategy.model.modules() if hasattr(layer, "task_index")
    ]
    assert torch.equal(*logits) and owned == pytest.approx([0.25] * len(owned), abs=0.02)


def test_every_baseline_that_takes_convolutions_runs_on_them(compare):
    names = "ewc lwf gem agem replay der si mas avalanche.training.AGEM@patterns_per_exp=20"
    status, runs = compare(f"--model convnet --shots 4 --test-shots 2 --strategies {names}")
    assert status == 0, [run.get("error") for run in runs]


@pytest.mark.parametrize("name", ["naive", "ewc", "avalanche.training.Naive"])
def test_a_baseline_keeps_each_tasks_batch_norm_statistics_and_counts_their_bytes(name, compare):
    rows = f"{name} {name}@statistics=shared"
    _, (own, shared) = compare(
        f"--strategies {rows} --model convnet --set lr=0 --evaluate learnt --benchmark {__name__}.shifted"
    )
    (before, _), (after, second) = own["accuracy_matrix"]
    assert before == after != shared["accuracy_matrix"][1][0] and second == shared["accuracy_matrix"][1][1]
    assert own["inference_bytes"] > shared["inference_bytes"]


def shifted():
    x, y = blobs(0, 1000, (1, 8, 8), classes=10)
    tasks = [TensorDataset(x + 5 * task, y) for task in range(2)]
    return from_datasets(tasks, tasks)


def test_a_finished_tasks_statistics_follow_the_weights():
    class Rescaling(SupervisedPlugin):
        def after_training_epoch(self, strategy, **kwargs):
            if strategy.clock.train_exp_counter:
                strategy.model.body[0].weight.data *= 3
                strategy.model.body[0].bias.data += 2

    first, second = stream(dataset(*blobs(0), 0), dataset(blobs(1)[0] + 4, blobs(1)[1], 1))
    strategy = trained(Naive, [first], plugins=[Rescaling(), TaskStatistics()], train_epochs=20)
    strategy.optimizer.param_groups[0]["lr"], strategy.train_epochs, logits = 0, 1, []
    strategy.model.register_forward_hook(lambda model, _, output: logits.append(output))
    strategy.eval(first)
    before = logits[-1]
    strategy.train(second)
    strategy.eval(first)
    torch.testing.assert_close(logits[-1], before, atol=1e-2, rtol=1e-3)

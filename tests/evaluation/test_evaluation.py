from statistics import fmean

import pytest
import torch
from avalanche.benchmarks import nc_benchmark, ni_benchmark
from avalanche.evaluation.metrics import accuracy_metrics, bwt_metrics
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch.utils.data import TensorDataset

from avalanche_ext import GPM, WSN
from avalanche_ext.evaluation import ContinualMetrics, WandbLogger, scores
from tests.helpers import blobs, build, on_host, small_model
from tests.helpers.wandb_runs import read_runs


def benchmark():
    data = TensorDataset(*blobs(0, 240, classes=6, noise=1.5))
    return nc_benchmark(data, data, 3, True, seed=0)


def test_acc_and_bwt_agree_with_avalanches_metrics():
    model, streams = small_model(False, classes=6), benchmark()
    evaluator = EvaluationPlugin(ContinualMetrics(), accuracy_metrics(experience=True), bwt_metrics(stream=True))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    strategy = Naive(model=model, optimizer=optimizer, train_mb_size=16, train_epochs=3, evaluator=evaluator)
    for experience in streams.train_stream:
        strategy.train(experience)
        results = strategy.eval(streams.test_stream)
    assert results["ACC"] == pytest.approx(fmean(v for k, v in results.items() if k.startswith("Top1_Acc_Exp")))
    assert results["BWT"] < -0.1
    assert results["BWT"] == pytest.approx(results["StreamBWT/eval_phase/test_stream"])
    assert "FWT" not in results


def test_one_test_set_for_all_experiences_gives_its_latest_accuracy():
    data, seen = TensorDataset(*blobs(0, 240, noise=2)), []
    streams, evaluator = (
        ni_benchmark(data, data, 3, seed=0),
        EvaluationPlugin(ContinualMetrics(), accuracy_metrics(stream=True)),
    )
    strategy = on_host(Naive, evaluator=evaluator, train_epochs=1)
    for experience in streams.train_stream:
        strategy.train(experience)
        results = strategy.eval(streams.test_stream)
        seen.append(results["Top1_Acc_Stream/eval_phase/test_stream/Task000"])
        assert (results["ACC"], results["AIA"]) == pytest.approx((seen[-1], fmean(seen)))
    assert len(set(seen)) == 3 and "BWT" not in results


def test_other_streams_and_evaluation_inside_a_task_are_left_out_in_any_task_order():
    metrics, streams = ContinualMetrics(), benchmark()
    strategy = build(WSN, evaluator=EvaluationPlugin(metrics), eval_every=2)
    for position in (2, 0):
        strategy.train(streams.train_stream[position], eval_streams=[streams.test_stream])
        strategy.eval(streams.test_stream)
        strategy.eval(streams.train_stream)
    result = metrics.result()
    assert (metrics.trained, result["BWT"]) == ([2, 0], 0)
    assert result["ACC"] == fmean(result["accuracy_matrix"][-1][:2]) > 0.8


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "has_labels", "order"), [(WSN, True, [3, 0, 2]), (WSN, False, [0, 1, 2]), (GPM, False, [0, 1, 2])]
)
def test_acc_after_loading_is_that_of_an_unbroken_run(kind, has_labels, order, tmp_path, capsys):
    data = TensorDataset(*blobs(0, 240, classes=8, noise=2))
    streams = nc_benchmark(data, data, 4, has_labels, seed=0)

    def built():
        torch.manual_seed(0)
        return build(kind, small_model(False, classes=8), evaluator=EvaluationPlugin(ContinualMetrics()))

    unbroken, resumed = built(), built()
    for position in order[:2]:
        unbroken.train(streams.train_stream[position])
    unbroken.save(tmp_path / "state")
    resumed.load(tmp_path / "state")
    assert resumed.eval(streams.test_stream)["ACC"] == pytest.approx(unbroken.eval(streams.test_stream)["ACC"])
    for strategy in (unbroken, resumed):
        strategy.train(streams.train_stream[order[2]])
    results = resumed.eval(streams.test_stream)
    assert results["ACC"] == pytest.approx(unbroken.eval(streams.test_stream)["ACC"])
    assert not {"BWT", "AIA", "Forgetting"} & results.keys()
    assert capsys.readouterr().err.count("Only ACC") == 1


def test_two_loggers_keep_their_runs_apart(tmp_path):
    streams, logged = benchmark(), {}
    with WandbLogger("p", "a", dir=tmp_path) as first, WandbLogger("p", "b", dir=tmp_path) as second:
        for name, logger, epochs in (("a", first, 1), ("b", second, 3)):
            evaluator = EvaluationPlugin(ContinualMetrics(), accuracy_metrics(epoch=True), loggers=logger)
            strategy = build(WSN, evaluator=evaluator, train_epochs=epochs)
            strategy.train(streams.train_stream[0])
            logged[name] = [strategy.eval(streams.test_stream)["ACC"]], epochs, 0
    for name, run in read_runs(tmp_path).items():
        found = (
            [row["ACC"] for row in run["history"] if "ACC" in row],
            sum("iteration" in row for row in run["history"]),
        )
        assert (*found, run["exit"]) == logged.pop(name)
    assert not logged


def test_scores_of_a_hand_worked_matrix():
    matrix = [[0.9, 0.2, 0.1], [0.8, 0.7, 0.4], [0.6, 0.8, 1.0]]
    assert scores.acc(matrix) == pytest.approx(0.8)
    assert scores.bwt(matrix) == pytest.approx((-0.3 + 0.1) / 2)
    assert scores.fwt(matrix, [0.1, 0.1, 0.1]) == pytest.approx((0.1 + 0.3) / 2)
    assert scores.fwt_vs_one(matrix, [0.5, 0.6, 0.7]) == pytest.approx((0.1 + 0.3) / 2)
    assert scores.average_incremental_acc(matrix) == pytest.approx((0.9 + 0.75 + 0.8) / 3)
    assert scores.forgetting([[0.5, 0.9, 0.1], *matrix[1:]]) == pytest.approx((0.2 - 0.1) / 2)


def test_undefined_scores_are_none():
    assert scores.bwt([[0.9]]) is scores.fwt([[0.9]], [0.1]) is scores.acc([]) is None
    assert scores.forgetting([[0.9]]) is scores.average_incremental_acc([[None, None], [0.5, 0.5]]) is None
    assert scores.bwt([[None, None], [0.5, 0.5]]) is scores.fwt_vs_one([[1, 1], [1, 1]], None) is None

"""Accuracy on every form of target, and scores of the user's own."""

import pytest
import torch
from avalanche.evaluation.metrics import confusion_matrix_metrics
from avalanche.training.plugins import EvaluationPlugin
from torch import nn

from avalanche_ext import ONE
from avalanche_ext.evaluation import ContinualMetrics, WandbLogger
from avalanche_ext.inspection.accuracy import Accuracy
from avalanche_ext.inspection.targets import Targets
from avalanche_ext.streams import permuted_digits
from tests.helpers import build, dataset, stream, trained

LOGITS = torch.tensor([[2.0, -1, -1], [-1, 2, 1], [-1, -1, 2], [2, -1, -1]])
CLASSES = torch.tensor([0, 1, 2, 1])
CE, BCE = nn.CrossEntropyLoss(), nn.BCEWithLogitsLoss()


@pytest.mark.parametrize(
    ("criterion", "logits", "y", "expected"),
    [
        (CE, LOGITS, CLASSES, 3 / 4),
        (CE, (LOGITS, torch.tensor(0.0)), CLASSES[:, None], 3 / 4),
        (CE, LOGITS, torch.eye(3)[CLASSES], 3 / 4),
        (BCE, LOGITS, torch.eye(3)[CLASSES], 3 / 4),
        (CE, LOGITS, 0.7 * torch.eye(3)[CLASSES] + 0.1, 3 / 4),
        (BCE, LOGITS[:, :1], torch.tensor([[1.0], [0], [1], [0]]), 2 / 4),
        (BCE, LOGITS[:, 0], torch.tensor([1.0, 0, 0, 0]), 3 / 4),
        (nn.BCELoss(), LOGITS[:, :1].sigmoid(), torch.tensor([1, 0, 0, 0]), 3 / 4),
        (BCE, LOGITS, torch.tensor([[1.0, 0, 0], [0, 1, 1], [0, 0, 1], [1, 1, 0]]), 11 / 12),
        (CE, LOGITS.T.reshape(1, 3, 2, 2), CLASSES.reshape(1, 2, 2), 3 / 4),
        (CE, LOGITS[None], torch.tensor([[0, -100, 2, 1]]), 2 / 3),
        (None, LOGITS[None, :3].roll(1, 2), torch.tensor([[1, 2, 0]]), 1),
        (CE, LOGITS[None, :3].roll(1, 2), torch.tensor([[2, 0, 1]]), 1),
        (nn.MSELoss(), LOGITS, LOGITS + 0.5, None),
        (nn.MSELoss(), LOGITS[:, :1], torch.tensor([[3.0], [1], [0], [7]]), None),
    ],
)
def test_hand_worked_cases(criterion, logits, y, expected):
    accuracy = Accuracy()
    accuracy.add(logits, y, Targets(criterion))
    assert accuracy.result() == expected


def regression(metrics):
    x = torch.randn(40, 12)
    tasks = stream(dataset(x, x[:, :1], 0, targets=False))
    strategy = trained(ONE, tasks, nn.Linear(12, 1), criterion=nn.MSELoss(), evaluator=EvaluationPlugin(metrics))
    return strategy.eval(tasks), float(nn.functional.l1_loss(strategy.predict(x, 0), x[:, :1]))


def test_a_regression_has_no_accuracy_but_takes_a_score():
    with pytest.warns(UserWarning, match="have no accuracy.*score="):
        assert regression(ContinualMetrics("train"))[0] == {}
    results, error = regression(ContinualMetrics("train", score=nn.functional.l1_loss))
    assert results["SCORE"] == pytest.approx(error)
    assert "ACC" not in results


@pytest.mark.parametrize("as_image", [False, True])
def test_avalanches_confusion_matrix_works_on_our_streams_and_reaches_wandb(as_image, tmp_path):
    benchmark, matrix = permuted_digits(tasks=1), confusion_matrix_metrics(10, save_image=as_image, stream=True)
    with WandbLogger("project", dir=tmp_path, reinit="finish_previous") as logger:
        evaluator = EvaluationPlugin(matrix, loggers=logger)
        build(ONE, nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), evaluator=evaluator).eval(benchmark.test_stream)
    assert len(list(tmp_path.rglob("ConfusionMatrix*/**/*.png" if as_image else "ConfusionMatrix*/**/*.json"))) == 1

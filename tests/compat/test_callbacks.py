"""Skipping the evaluator's idle events must hold back nothing that a plugin publishes."""

import torch
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metric_results import MetricValue
from avalanche.logging import BaseLogger
from avalanche.training.plugins import EvaluationPlugin

from avalanche_ext import STIL


def test_a_published_value_reaches_the_loggers_before_the_next_step():
    logged, logged_at_step = [], []

    class Logger(BaseLogger):
        def log_single_metric(self, name, value, x_plot):
            logged.append(value)

    class Publisher(SupervisedPlugin):
        def after_backward(self, strategy, **kwargs):
            step = len(logged_at_step)
            logged_at_step.append(list(logged))
            strategy.evaluator.publish_metric_value(MetricValue(self, "step", step, step))

    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    strategy = STIL(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        train_mb_size=8,
        plugins=[Publisher()],
        evaluator=EvaluationPlugin(loggers=[Logger()]),
    )
    strategy.learn(torch.utils.data.TensorDataset(torch.randn(24, 4), torch.arange(24) % 2))
    assert logged_at_step == [[], [0], [0, 1]]
    assert logged == [0, 1, 2]

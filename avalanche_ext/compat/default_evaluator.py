"""Avalanche's default evaluator, with an accuracy that takes every form of target. Its own fails on tokens.

Checkpoints name the three metrics, so they must keep their names and their place.
"""

from typing import Any

from avalanche.evaluation import metrics
from avalanche.training.plugins.evaluation import EvaluationPlugin, default_loggers

from avalanche_ext.inspection.accuracy import Accuracy
from avalanche_ext.inspection.nests import row_count
from avalanche_ext.inspection.targets import Targets


class _OfAnyTargets:
    _metric: Any

    def update(self, strategy: Any) -> None:
        accuracy = Accuracy()
        accuracy.add(strategy.mb_output, strategy.mb_y, Targets(strategy._criterion, strategy.model))
        if (share := accuracy.result()) is not None:
            self._metric._mean_accuracy.update(share, row_count(strategy.mb_y))


class EpochAccuracy(_OfAnyTargets, metrics.EpochAccuracy):
    pass


class ExperienceAccuracy(_OfAnyTargets, metrics.ExperienceAccuracy):
    pass


class StreamAccuracy(_OfAnyTargets, metrics.StreamAccuracy):
    pass


def default_evaluator() -> EvaluationPlugin:
    accuracies = [EpochAccuracy(), ExperienceAccuracy(), StreamAccuracy()]
    losses = metrics.loss_metrics(epoch=True, experience=True, stream=True)
    return EvaluationPlugin(accuracies, losses, loggers=default_loggers)

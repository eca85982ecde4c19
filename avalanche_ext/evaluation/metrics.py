import math
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any

import torch
from avalanche.benchmarks.scenarios.generic_scenario import SequenceCLStream
from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue

from avalanche_ext.datasets.experiences import task_labels
from avalanche_ext.errors import require
from avalanche_ext.evaluation import scores
from avalanche_ext.evaluation.transfer import Transfer, trains_separate_networks, transfer_of
from avalanche_ext.hosts.plugin import MethodPlugin
from avalanche_ext.inspection.accuracy import Accuracy
from avalanche_ext.inspection.nests import row_count
from avalanche_ext.inspection.targets import Targets

_HOW_TO_GET_FWT = {
    Transfer.ZERO_SHOT: "FWT is left out. For it, evaluate the whole stream before training, and after each task.",
    Transfer.VS_ONE: "FWT is left out: with a head per task it is the gain over separate networks. For it, train ONE "
    "on all tasks, and pass its metrics' when_learnt() as ContinualMetrics(separate_accuracies=...).",
}
_WHY_ONLY_ACC = (
    "Only ACC is logged, since this metric did not see the earlier tasks being learnt. For BWT and FWT, go on with the "
    "same ContinualMetrics object, which Avalanche's save_checkpoint keeps."
)


class ContinualMetrics(PluginMetric):
    """Logs `ACC`, `BWT`, `FWT`, `FWT_vs_ONE`, `AIA` (average incremental accuracy), `Forgetting` and `accuracy_matrix`
    each time `stream` is evaluated between tasks.

    With one head, FWT is the zero-shot figure, which needs one evaluation before any training. With a head per task it
    is `FWT_vs_ONE`, the gain over a separate network. `FWT_definition` is logged beside it, and says which.

    Training and test experiences are paired by their position in their streams. An undefined figure is not logged.
    Where one test set serves all tasks, only `ACC` and `AIA` are. If some tasks were learnt before this metric was
    there, as after `load`, only `ACC` is.

    :param separate_accuracies: by experience, the accuracy of a separate network, as `when_learnt` gives it for ONE.
    :param score: `score(outputs, targets)` gives a batch's mean of your own measure, or its value for each sample.
        It replaces accuracy, and is logged as `SCORE` and `score_matrix`.
    """

    score: Callable[[Any, Any], Any] | None = None  # A checkpoint of version 0.1 has none.
    transfer, is_separate, explains_missing_fwt = Transfer.ZERO_SHOT, False, True
    _has_one_test_set = False
    _task_labels: dict[int, list[int]] = {}  # by experience; replaced, never written to
    _earlier_tasks: Sequence[int] = ()  # of each experience that the strategy had learnt when this metric began
    _is_routed = False

    def __init__(
        self,
        stream: str = "test",
        separate_accuracies: Sequence[float | None] | None = None,
        score: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        super().__init__()
        if separate_accuracies is not None:
            values = list(separate_accuracies) if isinstance(separate_accuracies, Iterable) else [math.inf]
            is_valid = all(each is None or (math.isfinite(each) if score else 0 <= each <= 1) for each in values)
            require(is_valid, "separate_accuracies", separate_accuracies, "a list of accuracies from 0 to 1")
            separate_accuracies = values
        self.stream, self.separate_accuracies, self.score = stream, separate_accuracies, score
        self.reset()

    def reset(self) -> None:
        self.trained: list[int] = []  # experiences, in the order first trained
        self.rows: list[dict[int, float]] = [{}]  # the first is from before any training
        self._in_task = self._measured = False

    def result(self) -> dict[str, Any]:
        """The figures, and the matrix with its columns in training order and untrained tasks last."""
        return self._figures(len(self.trained))

    def when_learnt(self) -> list[float | None]:
        """By experience, its accuracy just after it was trained."""
        found = {experience: row.get(experience) for experience, row in zip(self.trained, self.rows[1:], strict=True)}
        return [found.get(experience) for experience in range(max(found, default=-1) + 1)]

    def values(self, tasks: int) -> list[MetricValue]:
        """What was logged after `tasks` tasks."""
        learnt = tasks + len(self._learnt_earlier())
        figures = self._figures(tasks) if learnt else {}
        return [MetricValue(self, name, value, learnt) for name, value in figures.items() if value is not None]

    def _learnt_earlier(self) -> list[int]:
        """The evaluated experiences that were learnt before this metric began. A task may span several."""
        left, found = list(self._earlier_tasks), []
        for position, labels in sorted(self._task_labels.items()):
            tasks = [position] if self._is_routed else labels
            if left and set(tasks) <= set(left):
                found.append(position)
                left = [*(Counter(left) - Counter(tasks)).elements()]
        return [position for position in found if position not in self.trained]

    def _figures(self, tasks: int) -> dict[str, Any]:
        if earlier := self._learnt_earlier():
            row = [self.rows[tasks].get(at) for at in earlier + self.trained[:tasks] * (not self._has_one_test_set)]
            return {"SCORE" if self.score else "ACC": scores.acc([row] * len(row))}
        if self._has_one_test_set and tasks and self.trained[:tasks] != [0]:
            measured = [row[0] for row in self.rows[1 : tasks + 1] if row]
            average = fmean(measured) if len(measured) == tasks else None
            return {"SCORE" if self.score else "ACC": self.rows[tasks].get(0), "AIA": average}
        columns = [*self.trained, *sorted(set().union(*self.rows) - set(self.trained))]
        initial, *matrix = ([row.get(column) for column in columns] for row in self.rows[: tasks + 1])
        known = dict(enumerate(self.separate_accuracies or ()))
        separate = [known.get(column) for column in columns]
        fwt = scores.forward_transfer(matrix, initial, separate, self.transfer == Transfer.VS_ONE, self.is_separate)
        return {
            "SCORE" if self.score else "ACC": scores.acc(matrix),
            "BWT": scores.bwt(matrix),
            "FWT": fwt,
            "FWT_definition": None if fwt is None else self.transfer.value,
            "FWT_vs_ONE": scores.fwt_vs_one(matrix, separate),
            "AIA": scores.average_incremental_acc(matrix),
            "Forgetting": scores.forgetting(matrix),
            "score_matrix" if self.score else "accuracy_matrix": matrix,
        }

    def before_training(self, strategy: Any) -> None:
        self._in_task = False

    def before_training_exp(self, strategy: Any) -> None:
        self._in_task = True
        self._note_earlier_tasks(strategy)

    def after_training_exp(self, strategy: Any) -> None:
        self._in_task = False
        if strategy.experience.current_experience in self.trained:
            self.rows[-1] = {}  # Training it again may have changed every cell.
        else:
            self.trained.append(strategy.experience.current_experience)
            self.rows.append({})

    def before_eval(self, strategy: Any) -> None:
        self._measured = False
        self._note_earlier_tasks(strategy)

    def _note_earlier_tasks(self, strategy: Any) -> None:
        if self.trained:
            return
        for method in strategy.plugins:
            if isinstance(method, MethodPlugin):
                finished = method._finished
                self._earlier_tasks = [visit["task"] for visit in finished.history if visit["task"] in finished.store]
                self._is_routed = finished.router is not None

    def before_eval_exp(self, strategy: Any) -> None:
        self._accuracy, self._score_sum, self._rows_seen = Accuracy(), 0.0, 0

    def after_eval_iteration(self, strategy: Any) -> None:
        self._rows_seen += (rows := row_count(strategy.mb_y))
        if self.score is None:
            self._accuracy.add(strategy.mb_output, strategy.mb_y, Targets(strategy._criterion, strategy.model))
        else:
            self._score_sum += rows * float(
                torch.as_tensor(self.score(strategy.mb_output, strategy.mb_y)).float().mean()
            )

    def after_eval_exp(self, strategy: Any) -> None:
        if self._in_task or strategy.experience.origin_stream.name != self.stream or not self._rows_seen:
            return
        value = self._score_sum / self._rows_seen if self.score else self._accuracy.result()
        if value is None:
            fix = "Pass ContinualMetrics(score=...) a measure of your own."
            warnings.warn(f"These targets are no classes, so they have no accuracy. {fix}", stacklevel=2)
        else:
            self.rows[-1][position := strategy.experience.current_experience] = value
            if position not in self._task_labels:
                self._task_labels = self._task_labels | {position: task_labels(strategy.experience)}
            self.describe(strategy, set().union(*self._task_labels.values()))
            self._measured, stream = True, strategy.experience.origin_stream
            self._has_one_test_set = isinstance(stream, SequenceCLStream) and stream._full_length() == 1

    def after_eval(self, strategy: Any) -> list[MetricValue]:
        if not self._measured:
            return []
        if self._learnt_earlier() and self.trained and self.explains_missing_fwt:
            self.explains_missing_fwt = False
            print(_WHY_ONLY_ACC, file=sys.stderr)
        is_expected = len(self.trained) > 1 and not self.is_separate and len(self.rows[-1]) > 1
        if is_expected and self.explains_missing_fwt and self.result().get("FWT", 0) is None:
            self.explains_missing_fwt = False
            print(_HOW_TO_GET_FWT[self.transfer], file=sys.stderr)
        return self.values(len(self.trained))

    def describe(self, strategy: Any, labels: set[int]) -> None:
        """Chooses the definition of FWT, for a stream with these task labels."""
        self.transfer, self.is_separate = transfer_of(strategy, labels), trains_separate_networks(strategy)

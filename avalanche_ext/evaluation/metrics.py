from collections.abc import Sequence
from typing import Any

from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue

from avalanche_ext.evaluation import scores


class ContinualMetrics(PluginMetric):
    """Logs `ACC`, `BWT`, `FWT`, `FWT_vs_ONE` and `accuracy_matrix` each time `stream` is evaluated between tasks.

    Training and test experiences are paired by their position in their streams. FWT needs one evaluation before
    any training. An undefined figure is not logged.

    :param separate_accuracies: by experience, the accuracy of a separate network, for `FWT_vs_ONE`.
    """

    def __init__(self, stream: str = "test", separate_accuracies: Sequence[float | None] | None = None) -> None:
        super().__init__()
        self.stream, self.separate_accuracies = stream, separate_accuracies
        self.reset()

    def reset(self) -> None:
        self.trained: list[int] = []  # experiences, in the order first trained
        self.rows: list[dict[int, float]] = [{}]  # the first is from before any training
        self._in_task = self._measured = False
        self._correct = self._seen = 0

    def result(self) -> dict[str, Any]:
        """The figures, and the matrix with its columns in training order and untrained tasks last."""
        return self._figures(len(self.trained))

    def values(self, tasks: int) -> list[MetricValue]:
        """What was logged after `tasks` tasks."""
        figures = self._figures(tasks) if tasks else {}
        return [MetricValue(self, name, value, tasks) for name, value in figures.items() if value is not None]

    def _figures(self, tasks: int) -> dict[str, Any]:
        columns = [*self.trained, *sorted(set().union(*self.rows) - set(self.trained))]
        initial, *matrix = ([row.get(column) for column in columns] for row in self.rows[: tasks + 1])
        known = dict(enumerate(self.separate_accuracies or ()))
        return {
            "ACC": scores.acc(matrix),
            "BWT": scores.bwt(matrix),
            "FWT": scores.fwt(matrix, initial),
            "FWT_vs_ONE": scores.fwt_vs_one(matrix, [known.get(column) for column in columns]),
            "accuracy_matrix": matrix,
        }

    def before_training(self, strategy: Any) -> None:
        self._in_task = False

    def before_training_exp(self, strategy: Any) -> None:
        self._in_task = True

    def after_training_exp(self, strategy: Any) -> None:
        self._in_task = False
        if strategy.experience.current_experience in self.trained:
            self.rows[-1] = {}  # Training it again may have changed every cell.
        else:
            self.trained.append(strategy.experience.current_experience)
            self.rows.append({})

    def before_eval(self, strategy: Any) -> None:
        self._measured = False

    def before_eval_exp(self, strategy: Any) -> None:
        self._correct = self._seen = 0

    def after_eval_iteration(self, strategy: Any) -> None:
        self._correct += (strategy.mb_output.argmax(1) == strategy.mb_y).sum()
        self._seen += strategy.mb_y.numel()

    def after_eval_exp(self, strategy: Any) -> None:
        if not self._in_task and strategy.experience.origin_stream.name == self.stream and self._seen:
            self.rows[-1][strategy.experience.current_experience] = int(self._correct) / self._seen
            self._measured = True

    def after_eval(self, strategy: Any) -> list[MetricValue]:
        return self.values(len(self.trained)) if self._measured else []

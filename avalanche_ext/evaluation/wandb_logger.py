import os
import warnings
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, Self

import wandb
from avalanche.evaluation.metric_results import AlternativeValues, MetricValue, TensorImage
from avalanche.logging import BaseLogger
from matplotlib.figure import Figure
from PIL.Image import Image
from torch import Tensor

from avalanche_ext.evaluation.heat_map import heat_map
from avalanche_ext.evaluation.metrics import ContinualMetrics


class WandbLogger(BaseLogger):
    """One wandb run, which `close()` or leaving a `with` block finishes. Avalanche's own fails on wandb 0.32.

    ContinualMetrics' figures are plotted against `tasks`, and all other numbers against `iteration`.
    `project` may be `team/project`. Further arguments go to `wandb.init`.
    """

    def __init__(
        self,
        project: str,
        name: str | None = None,
        config: Mapping[str, Any] | None = None,
        dir: str | os.PathLike[str] | None = None,
        **init: Any,
    ) -> None:
        super().__init__()
        if dir is not None:
            Path(dir).mkdir(parents=True, exist_ok=True)
        team, _, project = project.rpartition("/")
        self._arguments = {
            "entity": team or None,
            "project": project,
            "name": name,
            "config": dict(config or {}),
            "dir": dir and str(dir),
            **init,
        }
        self._run: Any = None
        self._start()

    def _start(self) -> None:
        self._run = wandb.init(**{"reinit": "create_new", **self._arguments})
        self._plotted: set[str] = set()

    @property
    def id(self) -> str:
        return self._run.id

    def log_metrics(self, metric_values: Sequence[MetricValue]) -> None:
        # wandb drops a point whose step goes backwards, so each x is logged as a value.
        rows: dict[tuple[str, int], dict[str, Any]] = {}
        for metric in metric_values:
            axis = "tasks" if isinstance(metric.origin, ContinualMetrics) else "iteration"
            is_matrix = axis == "tasks" and isinstance(metric.value, list)
            if shown := _matrix(metric.name, metric.value) if is_matrix else _shown(metric.name, metric.value):
                rows.setdefault((axis, metric.x_plot), {}).update(shown)
        for (axis, x), row in rows.items():
            if self._run is None:
                self._start()
            for name in row.keys() - self._plotted:
                self._run.define_metric(name, step_metric=axis, step_sync=False)
            self._plotted.update(row)
            self._run.log({**row, axis: x})

    def log(self, values: Mapping[str, Any]) -> None:
        """Anything that wandb takes, such as its images and tables."""
        self._run.log(dict(values))

    def summarise(self, values: Mapping[str, Any]) -> None:
        """Figures of the whole run, for wandb's table of runs."""
        self._run.summary.update(dict(values))

    def close(self, failed: bool = False) -> None:
        if self._run is not None:
            self._run.finish(exit_code=int(failed))
            self._run = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.close(failed=error_type is not None)

    def __getstate__(self) -> dict[str, Any]:
        """Loaded from a checkpoint, the logger resumes its run."""
        resume = {"id": self._run.id, "resume": "allow"} if self._run is not None else {}
        return {"_arguments": {**self._arguments, **resume}, "_run": None}


def _matrix(name: str, rows: list[list[float | None]]) -> dict[str, Any]:
    tasks = [f"task {task}" for task in range(len(rows[0]))]
    curves = zip(tasks, rows[-1], strict=True)
    shown: dict[str, Any] = {f"{name.removesuffix('_matrix')}/{task}": v for task, v in curves if v is not None}
    picture = {"heat_map": wandb.Image(heat_map(rows))} if name == "accuracy_matrix" else {}
    return shown | picture | {name: wandb.Table([*tasks], rows)}


def _shown(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {part: shown for key, one in value.items() for part, shown in _shown(f"{name}/{key}", one).items()}
    if (shown := _as_wandb_shows(value)) is None and value is not None:
        warnings.warn(f"wandb cannot show {name}, a {type(value).__name__}.", stacklevel=3)
    return {} if shown is None else {name: shown}


def _as_wandb_shows(value: Any) -> Any:
    if isinstance(value, AlternativeValues):
        return next((shown for one in value.alternatives if (shown := _as_wandb_shows(one)) is not None), None)
    if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1):
        return float(value)
    if isinstance(value, Image | Figure | TensorImage):
        return wandb.Image(value.image if isinstance(value, TensorImage) else value)
    if isinstance(value, Tensor) and value.dim() == 2:
        return wandb.Table([str(column) for column in range(value.shape[1])], value.tolist())
    if isinstance(value, Tensor):
        return wandb.Histogram(value.detach().flatten().tolist())
    return value if isinstance(value, str) else None

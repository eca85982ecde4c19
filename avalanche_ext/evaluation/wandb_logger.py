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

from avalanche_ext.evaluation.metrics import ContinualMetrics


class WandbLogger(BaseLogger):
    """One wandb run, which `close()` or leaving a `with` block finishes. Avalanche's own fails on wandb 0.32.

    ContinualMetrics' figures are plotted against `tasks`, and all other numbers against `iteration`.
    Further arguments go to `wandb.init`.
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
        self._arguments = {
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
        self._run.define_metric("*", step_metric="iteration", step_sync=False)
        for name in ("ACC", "SCORE", "BWT", "FWT", "FWT_vs_ONE"):
            self._run.define_metric(name, step_metric="tasks")

    def log_metrics(self, metric_values: Sequence[MetricValue]) -> None:
        # wandb drops a point whose step goes backwards, so each x is logged as a value.
        row: dict[str, Any] = {}
        for metric in metric_values:
            axis = "tasks" if isinstance(metric.origin, ContinualMetrics) else "iteration"
            parts = (
                {f"{metric.name}/{k}": v for k, v in metric.value.items()} if isinstance(metric.value, dict) else None
            )
            for name, value in (parts or {metric.name: metric.value}).items():
                if axis == "tasks" and isinstance(value, list):
                    row[name] = wandb.Table([f"task {task}" for task in range(len(value[0]))], value)
                elif (shown := _as_wandb_shows(value)) is not None:
                    row |= {name: shown, axis: metric.x_plot}
                elif value is not None:
                    warnings.warn(f"wandb cannot show {name}, a {type(value).__name__}.", stacklevel=2)
        if row:
            if self._run is None:
                self._start()
            self._run.log(row)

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

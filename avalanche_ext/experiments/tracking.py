"""What the comparison sends to wandb."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any

import wandb
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metric_results import MetricValue
from avalanche.evaluation.metrics import confusion_matrix_metrics
from avalanche.training.plugins import EvaluationPlugin

from avalanche_ext.errors import InputError
from avalanche_ext.evaluation import WandbLogger
from avalanche_ext.experiments import tables
from avalanche_ext.experiments.groups import Group
from avalanche_ext.experiments.latex import latex
from avalanche_ext.experiments.settings import Run
from avalanche_ext.files import write_text

SUMMARY = ["train_seconds", "inference_bytes", "training_bytes", "cap", "peak_memory"]
SUMMARY += ["task_found", "acc_with_labels", "router_acc"]  # without task labels
LOSS_EVERY = 50
MAX_CONFUSION_CLASSES = 30


def _set_variables(folder: Path) -> None:
    """wandb reads them once, when it starts."""
    os.environ.setdefault("WANDB_SILENT", "true")
    for variable in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        os.environ[variable] = str(folder.resolve() / "wandb")


def require_login(project: str, folder: Path) -> None:
    if project.count("/") > 1 or not all(project.split("/")) or set(project) & set("\\#?%:,"):
        raise InputError(f"wandb has no project {project!r}. Write project or team/project, without \\ # ? % : or ,")
    _set_variables(folder)
    if wandb.setup().settings.mode in ("offline", "dryrun", "disabled"):
        return
    try:
        is_logged_in = wandb.login()
    except wandb.Error:
        is_logged_in = False
    if not is_logged_in:
        raise InputError("wandb is not logged in. Run `wandb login`, or set WANDB_MODE=offline to log to the disk.")


def open_logger(run: Run, project: str, folder: Path, checkpoints: Path) -> tuple[WandbLogger, bool]:
    """The logger, and whether it continues the wandb run of a stopped attempt."""
    _set_variables(folder)
    path = checkpoints / "wandb.txt"
    earlier, _, id = path.read_text(encoding="utf-8").rpartition("/") if path.exists() else ("", "", "")
    resume = {"id": id, "resume": "allow"} if earlier == project else {}
    config = run.settings() | {"arguments": run.arguments}
    logger = WandbLogger(project, f"{run.label} seed {run.seed}", config, folder, group=run.label, **resume)
    write_text(path, f"{project}/{logger.id}")
    return logger, bool(resume)


def log_comparison(project: str, folder: Path, groups: Sequence[Group], pictures: Sequence[Path]) -> None:
    """One more wandb run holds what compares the others. The same rows go to the same run again."""
    _set_variables(folder)
    runs = [[run.get("key"), run["accuracy_matrix"]] for group in groups for run in group.runs.values()]
    name, id = f"comparison on {', '.join(dict.fromkeys(g.benchmark for g in groups))}", sha256(repr(runs).encode())
    keys = [key for key in tables.COLUMNS if any(group.values(key) for group in groups)]
    head, *rows = tables.rows(groups, keys=["seeds", *keys, "optimizer"])
    shown: dict[str, Any] = {path.stem: wandb.Image(str(path)) for path in pictures if path.suffix == ".png"}
    with WandbLogger(
        project, name, dir=folder, job_type="comparison", id=id.hexdigest()[:16], resume="allow"
    ) as logger:
        logger.log(shown | {"table": wandb.Table([*head], rows), "latex": latex(groups, None, None)})


class TrainingLoss(SupervisedPlugin):
    """The mean over a few steps. Avalanche's loss metrics would add to the time that is being measured."""

    def __init__(self, logger: WandbLogger) -> None:
        super().__init__()
        self._logger, self._sum, self._steps = logger, 0.0, 0

    def after_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        self._sum, self._steps = self._sum + strategy.loss.detach(), self._steps + 1
        if self._steps == LOSS_EVERY:
            self._log(strategy)

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        if self._steps:
            self._log(strategy)

    def _log(self, strategy: Any) -> None:
        loss = float(self._sum) / self._steps
        self._logger.log_metrics([MetricValue(self, "loss", loss, strategy.clock.train_iterations)])
        self._sum, self._steps = 0.0, 0


@contextmanager
def watching(strategy: Any, logger: WandbLogger | None, confused_classes: int | None) -> Iterator[list[Any]]:
    """Log the loss and, given a number of classes, Avalanche's confusion matrix. Yields the plugins that it adds,
    which no checkpoint may hold.
    """
    added: list[Any] = [TrainingLoss(logger)] if logger else []
    if logger and confused_classes and confused_classes <= MAX_CONFUSION_CLASSES:
        metrics = confusion_matrix_metrics(confused_classes, "true", stream=True)
        added.append(EvaluationPlugin(metrics, loggers=[logger], collect_all=False))
    strategy.plugins += added
    try:
        yield added
    finally:
        for plugin in added:
            strategy.plugins.remove(plugin)

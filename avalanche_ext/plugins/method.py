"""What every method gives its users."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_ext.arguments import FLAG, checked
from avalanche_ext.core.tree import stored_bytes
from avalanche_ext.errors import InputError
from avalanche_ext.inspection.calling import ModelCall
from avalanche_ext.inspection.nests import Nest
from avalanche_ext.parts.part import Part
from avalanche_ext.parts.routing import FitRouter
from avalanche_ext.plugins import forgetting, saving
from avalanche_ext.plugins.callbacks import Callbacks
from avalanche_ext.plugins.learner import Learner
from avalanche_ext.plugins.part_list import PartList
from avalanche_ext.plugins.summary import summary
from avalanche_ext.serving.export import standalone, warn_of_unsaved_statistics
from avalanche_ext.serving.finished import FinishedTasks
from avalanche_ext.store.tasks import Store
from avalanche_ext.training.host import Host


@dataclass(kw_only=True, eq=False)
class MethodPlugin(Callbacks):
    """A method is a dataclass whose fields are its arguments, and whose `parts` do the work.

    :param extra_parts: further parts, which run after the method's own.
    """

    extra_parts: Sequence[Part] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        routing = [FitRouter(self.router_size)] if self.infer_task else []
        self._set_parts(PartList([*self.parts(), *routing, *self.extra_parts]))

    def parts(self) -> list[Part]:
        raise NotImplementedError

    def predict(self, x: Nest, task: int | Sequence[int] | Tensor | None = None) -> Tensor:
        """The logits of a finished task, or of one per row. With `infer_task` and no task, log-probabilities of all
        classes seen. Safe from many threads, also while a task trains.
        """
        return self._finished.predict(x, task)

    def task_probabilities(self, x: Nest) -> Tensor:
        """With `infer_task`: for each row, how likely each of `finished_tasks()` is."""
        return self._finished.task_probabilities(x)

    def finished_tasks(self) -> list[int]:
        """Their labels, the latest last."""
        return self._finished.store.labels

    def export(self, task: int) -> nn.Module:
        """A finished task as a plain module in evaluation mode, which needs neither this package nor Avalanche."""
        finished = self._finished
        model = standalone(finished, finished.label(task))
        if hasattr(model, "peft_config") and self._learner is not None and self._learner.plan is not None:
            warn_of_unsaved_statistics(model, self._learner.plan["initial"])
        return model

    def save(self, path: saving.PathLike, inference_only: bool = False, frozen_weights: bool | None = None) -> None:
        """Being killed leaves the old file or the new. With `inference_only` the file holds no samples and no bases.
        Without `frozen_weights` it names those by checksum, and takes them from the model when it is loaded. By
        default they are left out only of a pretrained model's file for inference.
        """
        if not self._finished.history or self._learner is None:
            raise InputError("There is nothing to save yet. Call save() once a task is finished.")
        if frozen_weights is None:
            frozen_weights = not (inference_only and self._learner.plan and self._learner.plan["pretrained"])
        contents = checked("inference_only", inference_only, FLAG), checked("frozen_weights", frozen_weights, FLAG)
        saving.save(self._learner.progress(), self._name, self._arguments, path, *contents)

    def load(self, path: saving.PathLike, strategy: Host) -> None:
        """Put a saved state on `strategy`, which has this plugin. A file that is refused leaves it as it was."""
        saving.load(_idle(self._attach(strategy), "load"), self._name, self._arguments, path)

    def forget(self, task: int) -> None:
        """Remove a task and its samples, and free what only it used. No other task changes."""
        label = self._finished.label(task)
        forgetting.forget(_idle(self._attached, "forget"), label)

    def inference_bytes(self) -> int:
        """All that must be stored to predict on every task, as really encoded."""
        return self._finished.nbytes()

    def training_bytes(self) -> int:
        """All that learning one more task needs: also the initial weights, bases and kept samples."""
        return stored_bytes([self._finished.tree(), self._learner and self._learner.plan, self._parts.states()])

    def fullness(self) -> dict[str, float]:
        """For each weight that tasks share, the part that finished tasks have used up."""
        store = self._finished.store
        return {name: share for part in self._parts for name, share in part.fullness(store).items()}

    def summary(self) -> str:
        """A table of what happens to each parameter and buffer, and of how full each layer is."""
        return summary(self._learner, self.fullness())

    @property
    def _finished(self) -> FinishedTasks:
        if self._learner is None:
            return FinishedTasks(Store(torch.device("cpu")), ModelCall(nn.Identity()))
        self._learner.store_if_trained()
        return self._learner.finished

    @property
    def _name(self) -> str:
        """Of the class that lists the parts, so that a subclass which only adds to it opens its files."""
        return next(kind.__name__ for kind in type(self).__mro__ if "parts" in vars(kind)).removesuffix("Plugin")

    @property
    def _arguments(self) -> dict[str, Any]:
        """Those that a file can hold."""
        given = {declared.name: getattr(self, declared.name) for declared in fields(self)}
        scalars = (bool, int, float, str, type(None))
        items = {name: value if type(value) is list else [value] for name, value in given.items()}
        return {n: v for n, v in given.items() if n != "extra_parts" and all(type(i) in scalars for i in items[n])}


def _idle(learner: Learner, action: str) -> Learner:
    learner.store_if_trained()
    if learner.is_busy:
        raise InputError(f"A strategy cannot {action} while it trains. Call {action}() between tasks.")
    return learner

"""What this package changes in a step of Avalanche's template: for our strategies, the baselines and plugins' hosts."""

from typing import TYPE_CHECKING, Any

import torch
from avalanche.models import avalanche_forward
from torch import Tensor, nn

from avalanche_ext.compat.pickling import let_dill_find_optimizers
from avalanche_ext.datasets.collating import as_batch
from avalanche_ext.engine.runner import ModelRunner
from avalanche_ext.hosts.labels import TaskLabels
from avalanche_ext.inspection.heads import TaskDescription, grow
from avalanche_ext.inspection.nests import Nest, tensors_in, to_device

if TYPE_CHECKING:
    from avalanche.training.templates import SupervisedTemplate as Template
else:
    Template = object  # A template subclass may not be passed its siblings' arguments, so these are plain mixins.

let_dill_find_optimizers()


class Steps(Template):
    """Goes before SupervisedTemplate among the bases. It takes batches of any form, and scales a float16 loss."""

    model: nn.Module
    mbatch: Any
    loss: Tensor
    _runner: ModelRunner
    _task_labels: TaskLabels

    @property
    def _seed(self) -> int:
        """New heads are drawn from it."""
        return torch.initial_seed()

    def model_adaptation(self, model: nn.Module | None = None) -> nn.Module:
        """We describe the task ourselves, since its label may be ours, and not every experience lists its classes."""
        model = self.model if model is None else model
        for label, part in self._tasks_to_adapt_to().items() if self._runner.heads.adapts else ():
            grow(model, TaskDescription(label, self._task_labels.classes(part), part), self.device, self._seed)
        return model.to(self.device)

    def _tasks_to_adapt_to(self) -> dict[int, Any]:
        return self._task_labels.by_task(self.experience)

    def _unpack_minibatch(self) -> None:
        self.mbatch = as_batch(self.mbatch, self._task_labels.default)
        tasks = self._task_labels.of(self.mbatch)  # while the labels are still on the host
        is_in_place = self.device.type == "cpu" and all(tensor.is_cpu for tensor in tensors_in(self.mbatch))
        if not is_in_place or isinstance(self.mbatch, tuple):
            self.mbatch = to_device(list(self.mbatch), self.device, non_blocking=self.device.type == "cuda")
        self._task_labels.remember(self.mbatch, tasks)

    def forward(self) -> Nest:
        runner, tasks = self._runner, self._task_labels.of(self.mbatch)
        if len(tasks) == 1:
            outputs = runner.run(self.model, self.mb_x, tasks[0], self.mb_y if self._criterion is None else None)
        else:
            with runner.autocast():
                outputs = avalanche_forward(self.model, self.mb_x, self.mb_task_id)
        return outputs if self.is_training else runner.pad_logits(outputs, self.mb_y)

    def criterion(self) -> Any:
        with self._runner.autocast():
            return super().criterion()

    def backward(self) -> None:
        self._runner.scaling.backward(self.loss, self.retain_graph)

    def _after_backward(self, **kwargs: Any) -> None:
        self._runner.scaling.unscale(self.optimizer)  # here, since a subclass may have a `backward` of its own
        self._notify("after_backward", kwargs)

    def optimizer_step(self) -> None:
        self._runner.scaling.step(self.optimizer, super().optimizer_step)

    def _notify(self, event: str, kwargs: dict[str, Any]) -> None:
        getattr(super(), f"_{event}")(**kwargs)

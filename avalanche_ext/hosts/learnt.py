"""What every strategy and every plugin offers its users."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from avalanche_ext.arguments import FLAG, checked
from avalanche_ext.core.tree import stored_bytes
from avalanche_ext.engine import saving
from avalanche_ext.errors import InputError, require
from avalanche_ext.inspection.classes import Label
from avalanche_ext.inspection.nests import Nest
from avalanche_ext.inspection.roles import Role
from avalanche_ext.serving.export import standalone
from avalanche_ext.serving.finished import FinishedTasks
from avalanche_ext.text import aligned


class LearntTasks:
    @property
    def _plugin(self) -> Any:
        """The MethodPlugin that holds the tasks."""
        return self

    def predict(self, x: Nest, task: Label | Sequence[Label] | Tensor | None = None) -> Tensor:
        """The logits of a finished task, or of one task per row. With `infer_task` and no task, the log-probabilities
        of all classes seen. The only task needs no name. It is safe from many threads, also while a task trains.
        """
        return self._committed().predict(x, task)

    def task_probabilities(self, x: Nest) -> Tensor:
        """With `infer_task`: for each row, how likely each of `finished_tasks()` is."""
        return self._committed().task_probabilities(x)

    def finished_tasks(self) -> list[Any]:
        """Their names or, where they have none, their numbers. The latest comes last."""
        return self._committed().names()

    def classes(self, task: Label | None = None) -> list[Any]:
        """What each column of a task's logits stands for. With `infer_task` and no task, those of `predict(x)`."""
        finished, attempt = self._committed(), self._plugin._open_attempt
        is_open = attempt and task is not None and task in (attempt.naming.name, attempt.label)
        return list(is_open and attempt.naming.classes.labels or finished.classes(task))

    def export(self, task: Label | None = None) -> nn.Module:
        """A finished task as a plain module in evaluation mode, which needs neither this package nor Avalanche."""
        finished = self._committed()
        if engine := vars(self._plugin).get("_engine"):
            engine.require_unchanged_model("export")
        return standalone(finished, finished.label(task))

    def save(
        self,
        path: saving.PathLike,
        inference_only: bool = False,
        frozen_weights: bool | None = None,
        overwrite: bool = False,
    ) -> None:
        """Writes the finished tasks to a file, and any kept samples beside it. A kill leaves the old or the new.

        :param inference_only: Leave out the samples and bases that only further training needs.
        :param frozen_weights: If false, the file names frozen weights by checksum, and takes them from the model that
            it is loaded into. By default they are left out only of a pretrained model's file for inference.
        :param overwrite: Replace the file even if it has changed since this strategy loaded or saved it.
        """
        plugin = self._plugin
        if not self._committed().unused_label:
            raise InputError("There is nothing to save yet. Call save() once a task is finished.")
        if frozen_weights is None:
            frozen_weights = not (inference_only and plugin._plan and plugin._plan["pretrained"])
        contents = checked("inference_only", inference_only, FLAG), checked("frozen_weights", frozen_weights, FLAG)
        engine = plugin._engine if "_host" in vars(plugin) else plugin._attach(plugin._strategy)
        engine.require_unchanged_model("save")
        saving.save(engine, plugin._name, plugin._arguments, path, *contents, checked("overwrite", overwrite, FLAG))

    def forget(self, task: Label) -> None:
        """Removes a task and its samples, and frees what only it used. No other task changes."""
        require(task is not None, "task", task, "a name or a number")
        self._plugin._forget(self._committed().label(task))

    def inference_bytes(self) -> int:
        """All that must be stored to predict on every task, as it is really encoded."""
        return self._committed().nbytes()

    def training_bytes(self) -> int:
        """All that learning one more task needs, which includes the initial weights, bases and kept samples."""
        return stored_bytes([self._committed().tree(), self._plugin._plan, self._plugin._parts.states()])

    def fullness(self) -> dict[str, float]:
        """For each weight that tasks share, the part that finished tasks have used up."""
        store = self._committed().store
        return {name: share for part in self._plugin._parts for name, share in part.fullness(store).items()}

    def summary(self) -> str:
        """A table of what happens to each parameter and buffer, and of how full each layer is."""
        finished, plugin, fullness = self._committed(), self._plugin, self.fullness()
        if (plan := plugin._plan) is None or not finished.store.tasks:
            raise InputError("The model is examined on the first task's data. Call summary() after train().")
        rows = [("tensor", "shape", "role", "policy", "full")]
        for name, tensor in finished.outlines[finished.store.labels[-1]].model.items():
            role = Role(plan["roles"].get(name, Role.OTHER))
            is_head_vector = role == Role.HEAD and tensor.dim() < 2
            policy = ", ".join(part.treatment for part in plugin._parts if role in part.roles and not is_head_vector)
            full = f"{fullness[name]:.0%}" if name in fullness else ""
            rows.append((name, "x".join(map(str, tensor.shape)), role, policy or "per task", full))
        lines = aligned(rows)
        kind = "pretrained" if plan["pretrained"] else "random"
        lines.append(f"Tasks: {len(finished.store.tasks)}. The initial weights are taken as {kind}.")
        if plugin._read_whole_batches is not None:
            how = "in whole batches" if plugin._read_whole_batches else "sample by sample"
            lines.append(f"The last task was read {how}.")
        return "\n".join(lines)

    def _committed(self) -> FinishedTasks:
        """The finished tasks. Another plugin may ask in its `after_training_exp`, which comes before ours. It needs the
        task just trained among them, so that is then committed early.
        """
        if engine := vars(self._plugin).get("_engine"):
            engine.commit()
        return self._plugin._finished

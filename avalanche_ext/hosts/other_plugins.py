"""What Avalanche's own plugins hold of a task: replayed samples, penalties and teachers.

It is put back when a task fails, and removed when one is forgotten. The plugins that users write are left alone.
"""

import copy
import math
from typing import Any

import torch
from avalanche import training
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.benchmarks.utils.data_loader import GroupBalancedInfiniteDataLoader
from avalanche.core import SupervisedPlugin
from avalanche.training import plugins
from avalanche.training.utils import ParamData
from torch import Tensor

from avalanche_ext.datasets.batches import attribute_values
from avalanche_ext.datasets.collating import TASK_KEY
from avalanche_ext.datasets.subsets import detached_subset
from avalanche_ext.errors import InputError

OWNER_KEY = "avalanche_ext_task"
# Logs should keep a failed attempt, and the schedule is put back with the method's progress.
_LEFT_ALONE = (plugins.EvaluationPlugin, plugins.LRSchedulerPlugin, plugins.clock.Clock)


class OtherPlugins:
    """A snapshot of their attributes. It shares tensors and datasets, which they replace and seldom write to."""

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        self._saved: list[tuple[Any, Any]] = []  # each container or tensor, and its copy
        self._cumulative = strategy.dataset if isinstance(strategy, training.Cumulative) else None
        for plugin in strategy.plugins:
            if _is_avalanches(plugin) and not isinstance(plugin, _LEFT_ALONE):
                accumulates = type(plugin).after_training_iteration is not SupervisedPlugin.after_training_iteration
                self._save(plugin, set(), with_tensors=accumulates)

    def _save(self, value: Any, seen: set[int], with_tensors: bool) -> None:
        if id(value) in seen:
            return
        seen.add(id(value))
        value = vars(value) if _is_avalanches(value) else value
        if isinstance(value, dict | list | set):
            self._saved.append((value, copy.copy(value)))
        elif isinstance(value, Tensor) and with_tensors:
            self._saved.append((value.detach(), value.detach().clone()))
        if isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                self._save(item, seen, with_tensors)

    @property
    def read_the_head(self) -> bool:
        """Whether a plugin keeps a value per weight, or gives the live head earlier tasks' classes. Replay does not."""
        found = (plugin for plugin in self._strategy.plugins if _is_avalanches(plugin))
        return any(
            not isinstance(plugin, (*_LEFT_ALONE, plugins.ReplayPlugin, plugins.EarlyStoppingPlugin))
            for plugin in found
        )

    def restore(self) -> None:
        for live, saved in self._saved:
            if isinstance(live, Tensor):
                live.copy_(saved)
            elif isinstance(live, list):
                live[:] = saved
            else:
                live.clear()
                live.update(saved)
        if isinstance(self._strategy, training.Cumulative):
            self._strategy.dataset = self._cumulative

    def forget(self, task: int, tasks_by_experience: dict[int, int], infers_task: bool) -> None:
        """`tasks_by_experience` goes by Avalanche's clock, under which some plugins file what they keep."""
        strategy = self._strategy
        own = [experience for experience, label in tasks_by_experience.items() if label == task]
        if isinstance(strategy, training.Cumulative) and strategy.dataset is not None:
            kept = _others_samples(strategy.dataset, task, infers_task)
            strategy.dataset = detached_subset(strategy.dataset, kept) if kept else None
        for plugin in strategy.plugins:
            if hasattr(plugin, "storage_policy"):
                _forget_in_buffer(plugin.storage_policy, task, infers_task)
            elif isinstance(plugin, plugins.EWCPlugin):
                for experience in own:
                    plugin.saved_params[experience], plugin.importances[experience] = {}, {}
            elif isinstance(plugin, plugins.LwFPlugin):
                plugin.lwf.prev_classes_by_task.pop(None if infers_task else task, None)
                if max(tasks_by_experience, default=None) in own:  # The teacher is a copy of this task's network.
                    plugin.lwf.prev_model = None
            elif isinstance(plugin, plugins.GEMPlugin):
                _forget_in_gem(plugin, own)
            elif isinstance(plugin, plugins.AGEMPlugin):
                _forget_in_agem(plugin, task, infers_task)

    def drop_records_of_removed_weights(self, task: int) -> None:
        """Penalties keep a value per weight, also for a forgotten task's head, which is gone or has shrunk since."""
        live = dict(self._strategy.model.named_parameters())
        for records in (held for held, _ in self._saved if isinstance(held, dict)):
            for name, record in [(name, record) for name, record in records.items() if isinstance(record, ParamData)]:
                if (weight := live.get(name)) is None:
                    del records[name]
                elif math.prod(record.shape) > weight.numel() or f"classifiers.{task}." in name:
                    shape = weight.shape if len(record.shape) > 1 else (weight.numel(),)  # SI's are flat.
                    records[name] = ParamData(name, shape, device=record.device)


def keeps_samples(strategy: Any) -> bool:
    has_buffer = any(hasattr(p, "storage_policy") or isinstance(p, plugins.AGEMPlugin) for p in strategy.plugins)
    return has_buffer or isinstance(strategy, training.Cumulative)


def marked_as(experience: Any, task: int, strategy: Any) -> Any:
    """If anything will keep some of its samples, a copy of the experience in which each knows its task. Samples'
    own labels may be missing, or all 0.
    """
    if not keeps_samples(strategy):
        return experience
    marked = copy.copy(experience)
    marked._dataset = experience.dataset.update_data_attribute(OWNER_KEY, [task] * len(experience.dataset))
    return marked


def _is_avalanches(value: object) -> bool:
    """Whether it is one of Avalanche's plugins or a helper of theirs, such as a buffer, or of a subclass of those."""
    homes = ("avalanche.training.plugins", "avalanche.training.storage_policy", "avalanche.training.regularization")
    is_inner = any(kind.__module__.startswith((*homes, "avalanche.training.utils")) for kind in type(value).__mro__)
    return is_inner and hasattr(value, "__dict__")


def _forget_in_buffer(policy: Any, task: int, infers_task: bool) -> None:
    if hasattr(policy, "buffer_groups"):
        for group in policy.buffer_groups.values():
            _forget_in_buffer(group, task, infers_task)
        # Joined to an empty group, the others would lose their task labels.
        policy.buffer_groups = {key: group for key, group in policy.buffer_groups.items() if len(group.buffer)}
        return
    kept = _others_samples(policy.buffer, task, infers_task)
    if hasattr(policy, "_buffer_weights"):
        policy._buffer_weights = policy._buffer_weights[kept]
    policy.buffer = detached_subset(policy.buffer, kept)


def _others_samples(dataset: AvalancheDataset, task: int, infers_task: bool) -> list[int]:
    if not len(dataset):
        return []
    key = TASK_KEY if hasattr(dataset, TASK_KEY) and not infers_task else OWNER_KEY
    if not hasattr(dataset, key):
        raise InputError(
            f"A plugin keeps samples from before this version, and it is not known which are task {task}'s. Empty "
            "its buffer, and call forget() again."
        )
    return torch.nonzero(attribute_values(getattr(dataset, key)) != task).flatten().tolist()


def _forget_in_gem(plugin: Any, experiences: list[int]) -> None:
    """GEM reads a memory for every experience that the clock has counted, so another's takes each one's place. A
    repeated memory adds no constraint.
    """
    forgotten = [plugin.memory_x[experience] for experience in experiences if experience in plugin.memory_x]
    places = [at for at, x in plugin.memory_x.items() if any(x is own for own in forgotten)]
    other = next((at for at in plugin.memory_x if at not in places), None)
    if experiences and other is None:
        raise InputError("GEM cannot go on without any memory, so the last task must stay. Build a new strategy.")
    for memory in (plugin.memory_x, plugin.memory_y, plugin.memory_tid) if experiences else ():
        memory.update(dict.fromkeys([*places, *experiences], memory[other]))


def _forget_in_agem(plugin: Any, task: int, infers_task: bool) -> None:
    kept = (detached_subset(buffer, _others_samples(buffer, task, infers_task)) for buffer in plugin.buffers)
    plugin.buffers = [buffer for buffer in kept if len(buffer)]
    plugin.buffer_dataloader, plugin.buffer_dliter = None, iter([])
    if plugin.buffers:
        size = plugin.sample_size // len(plugin.buffers)
        plugin.buffer_dataloader = GroupBalancedInfiniteDataLoader(plugin.buffers, batch_size=size)
        plugin.buffer_dliter = iter(plugin.buffer_dataloader)

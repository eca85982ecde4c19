"""What a run reports of its strategy, beside the accuracy matrix."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

import torch
from avalanche.training import plugins

from avalanche_ext.core.tree import stored_bytes
from avalanche_ext.datasets.batches import read
from avalanche_ext.experiments.router_alone import RouterAlone
from avalanche_ext.experiments.task_statistics import TaskStatistics
from avalanche_ext.hosts.loop import Loop
from avalanche_ext.hosts.strategy import ContinualStrategy
from avalanche_ext.inspection.nests import to_device
from avalanche_ext.methods.stil.detector import Findings


def measures(strategy: Any, scored: list[Any]) -> dict[str, Any]:
    if not isinstance(strategy, ContinualStrategy):
        return dict(zip(("inference_bytes", "training_bytes"), stored_sizes(strategy), strict=True))
    found: dict[str, Any] = {"inference_bytes": strategy.inference_bytes(), "training_bytes": strategy.training_bytes()}
    if isinstance(strategy, RouterAlone):
        return found
    found["fullness"] = strategy.fullness()
    if hasattr(strategy.method, "capacity") and found["fullness"]:
        found["cap"] = strategy.method.capacity()
    if hasattr(strategy.method, "similar_tasks"):
        similar = strategy.method._parts.find(Findings).state["similar"]
        found["similar_tasks"] = {str(task): layers for task, layers in similar.items()}
    if strategy.method._engine.infers_task:
        by_task = [_routing(strategy, task, experience.dataset.eval()) for task, experience in enumerate(scored)]
        found |= {key: fmean(shares[key] for shares in by_task) for key in by_task[0]}
    return found


def _routing(strategy: ContinualStrategy, task: int, dataset: Any) -> dict[str, float]:
    finished, right = strategy.method._finished, dict.fromkeys(("task_found", "acc_with_labels", "router_acc"), 0)
    assert finished.router is not None
    for batch in read(dataset, torch.arange(len(dataset)), strategy.eval_mb_size):
        x, y = to_device(batch[:2], strategy.device)
        evidence = finished.evidence(x)
        right["task_found"] += int((evidence.logsumexp(2).argmax(1) == task).sum())
        right["acc_with_labels"] += int((strategy.predict(x, task).argmax(1) == y).sum())
        right["router_acc"] += int((finished.router.by_class(evidence).argmax(1) == y).sum())
    return {key: count / len(dataset) for key, count in right.items()}


def stored_sizes(strategy: Any) -> tuple[int, int | None]:
    """Inference and training bytes of one of Avalanche's strategies. What another plugin keeps is unknown."""
    statistics = [plugin.earlier() for plugin in strategy.plugins if isinstance(plugin, TaskStatistics)]
    model = stored_bytes([dict(strategy.model.state_dict()), statistics])
    if not isinstance(strategy, Loop):
        return model, None
    # Between tasks, LwF's teacher is the model itself.
    return model, model + stored_bytes([kept for holder in (strategy, *strategy.plugins) for kept in _kept(holder)])


def _kept(holder: Any) -> Iterator[Any]:
    """Samples count as the model receives them."""
    buffers = holder.buffers if isinstance(holder, plugins.AGEMPlugin) else []
    for buffer in [holder.storage_policy.buffer] if hasattr(holder, "storage_policy") else buffers:
        yield [list(batch) for batch in read(buffer.eval(), torch.arange(len(buffer)), 256)]
    if isinstance(holder, plugins.GEMPlugin):
        yield [holder.memory_x, holder.memory_y]
    by_name: list[dict[str, Any]] = []
    if isinstance(holder, plugins.EWCPlugin):
        by_name = [*holder.saved_params.values(), *holder.importances.values()]
    elif isinstance(holder, plugins.MASPlugin):
        by_name = [holder.params or {}, holder.importance or {}]
    elif isinstance(holder, plugins.SynapticIntelligencePlugin):
        by_name = [*holder.ewc_data, holder.syn_data["cum_trajectory"]]
    yield [value.data for values in by_name for value in values.values()]

"""Which definition of forward transfer (FWT) means something for a strategy.

An unlearnt task's own head is untrained, so scoring that task beforehand measures only chance.
"""

from collections.abc import Collection
from enum import StrEnum
from typing import Any

from avalanche.models import MultiTaskModule

from avalanche_ext.hosts.plugin import MethodPlugin
from avalanche_ext.methods.one import ONEPlugin


class Transfer(StrEnum):
    ZERO_SHOT = "zero-shot"  # accuracy just before a task is trained, less that of the untrained model
    VS_ONE = "vs ONE"  # accuracy just after it, less that of a separate network


def transfer_of(strategy: Any, task_labels: Collection[int]) -> Transfer:
    """Our methods keep a head for each labelled task, also where the model has only one."""
    methods = [plugin for plugin in strategy.plugins if isinstance(plugin, MethodPlugin)]
    has_heads = methods or any(isinstance(module, MultiTaskModule) for module in strategy.model.modules())
    is_routed = any(method.infer_task for method in methods)
    return Transfer.VS_ONE if has_heads and len(task_labels) > 1 and not is_routed else Transfer.ZERO_SHOT


def trains_separate_networks(strategy: Any) -> bool:
    return any(isinstance(plugin, ONEPlugin) and not plugin.warm_start for plugin in strategy.plugins)

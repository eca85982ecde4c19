"""Our router as a baseline of its own. It shows how much of a result without task labels is owed to the networks."""

from dataclasses import replace
from typing import Any

from avalanche_ext.core.tree import stored_bytes
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.routing import FitRouter
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.errors import InputError
from avalanche_ext.methods.plus.plus import STILPlus
from avalanche_ext.serving.router import Columns


class WithoutNetworks(Part):
    """The first task is trained, since the router may read its features. A later one stops after a step."""

    def after_step(self, task: CurrentTask) -> None:
        if task.earlier:
            task.stop()

    def after_storing(self, task: CurrentTask) -> None:
        router = task.draft.finished.router
        assert router is not None
        columns: dict[int, Columns] = {label: {**own, "vote": 0} for label, own in router.columns.items()}
        task.draft.keep_router(replace(router, columns=columns))


class RouterAlone(STILPlus):
    """Its byte figures leave out the tasks' networks, which are never run."""

    title, paper, settable = "Router alone", "osn-paper", ("pretrained", "head_from_means", "infer_task", "router_size")

    def __init__(self, *, infer_task: bool = False, **options: Any) -> None:
        if not infer_task:
            raise InputError("With task labels there is nothing to route. Use --scenario class or --scenario domain.")
        super().__init__(infer_task=True, forward_transfer=False, extra_parts=[WithoutNetworks()], **options)

    def inference_bytes(self) -> int:
        return stored_bytes(self.method._finished.tree()["router"])

    def training_bytes(self) -> int:
        return stored_bytes([self.method._finished.tree()["router"], self.method._parts.find(FitRouter).state])

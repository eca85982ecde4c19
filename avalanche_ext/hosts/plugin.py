"""The base class of every method: its shared arguments, and what it gives its users."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from avalanche_ext.arguments import FLAG, Checked, Flag, checked, or_none, whole
from avalanche_ext.compat.old_checkpoints import plugin_from_0_2
from avalanche_ext.compat.pickling import PickledByPublicName, pickle_by_name
from avalanche_ext.core.tree import stored_bytes
from avalanche_ext.engine import saving
from avalanche_ext.engine.engine import Engine, Naming
from avalanche_ext.engine.part import Part, PartList
from avalanche_ext.engine.routing import FitRouter
from avalanche_ext.errors import InputError
from avalanche_ext.hosts.hooks import Hooks
from avalanche_ext.hosts.other_plugins import OtherPlugins
from avalanche_ext.inspection.calling import ModelCall
from avalanche_ext.inspection.nests import Nest
from avalanche_ext.inspection.roles import Plan, Role
from avalanche_ext.serving.export import standalone, warn_of_unsaved_statistics
from avalanche_ext.serving.finished import FinishedTasks, Label
from avalanche_ext.store.tasks import Store
from avalanche_ext.text import aligned

MAX_ROUTER_SIZE = 20_000
_LIVE_OBJECTS = ("_parts", "_host", "_dispatcher", "_other_plugins", "_interrupted")
RouterSize = Annotated[int, whole(f"a whole number from 1 to {MAX_ROUTER_SIZE}", lambda n: 1 <= n <= MAX_ROUTER_SIZE)]


@dataclass(kw_only=True, eq=False)
class MethodPlugin(PickledByPublicName, Checked, Hooks):
    """A method is a dataclass whose fields are its arguments, and whose `parts` do the work.

    `ContinualStrategy` describes the fields below, and the methods that have no docstring here.
    """

    pretrained: Annotated[bool | None, or_none(FLAG)] = None
    allow_revisit: Flag = False
    infer_task: Annotated[bool | None, or_none(FLAG)] = None
    router_size: RouterSize = 4000
    extra_parts: Sequence[Part] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._build_parts()

    def parts(self) -> list[Part]:
        raise NotImplementedError

    def predict(self, x: Nest, task: Label | Sequence[Label] | Tensor | None = None) -> Tensor:
        return self._finished.predict(x, task)

    def task_probabilities(self, x: Nest) -> Tensor:
        return self._finished.task_probabilities(x)

    def finished_tasks(self) -> list[Any]:
        return self._finished.names()

    def classes(self, task: Label | None = None) -> list[Any]:
        finished, naming = self._finished, self._engine.open_naming if "_engine" in vars(self) else Naming()
        is_open = naming.classes and task is not None and task in (naming.name, self._engine.open_label)
        return list(naming.classes or ()) if is_open else finished.classes(task)

    def export(self, task: Label) -> nn.Module:
        finished = self._finished
        model = standalone(finished, finished.label(task))
        if hasattr(model, "peft_config") and self._plan is not None:
            warn_of_unsaved_statistics(model, self._plan["initial"])
        return model

    def save(self, path: saving.PathLike, inference_only: bool = False, frozen_weights: bool | None = None) -> None:
        if not self._finished.history:
            raise InputError("There is nothing to save yet. Call save() once a task is finished.")
        if frozen_weights is None:
            frozen_weights = not (inference_only and self._plan and self._plan["pretrained"])
        contents = checked("inference_only", inference_only, FLAG), checked("frozen_weights", frozen_weights, FLAG)
        engine = self._engine if "_host" in vars(self) else self._attach(self._strategy)
        saving.save(engine, self._name, self._arguments, path, *contents)

    def load(self, path: saving.PathLike, strategy: Any) -> None:
        """Puts a saved state on `strategy`, which has this plugin. A file that is refused leaves it as it was."""
        saving.load(self._between_tasks(strategy, "load"), self._name, self._arguments, path)
        self._confirm()

    def forget(self, task: Label) -> None:
        label = self._finished.label(task)
        engine = self._between_tasks(self._strategy, "forget")
        others = OtherPlugins(self._strategy)
        try:
            others.forget(label, self._tasks_by_experience, engine.infers_task)
            engine.forget(label)
        except BaseException:
            others.restore()
            raise
        self._confirm()

    def inference_bytes(self) -> int:
        return self._finished.nbytes()

    def training_bytes(self) -> int:
        return stored_bytes([self._finished.tree(), self._plan, self._parts.states()])

    def fullness(self) -> dict[str, float]:
        store = self._finished.store
        return {name: share for part in self._parts for name, share in part.fullness(store).items()}

    def summary(self) -> str:
        finished, plan, fullness = self._finished, self._plan, self.fullness()
        if plan is None or not finished.store.tasks:
            raise InputError("The model is examined on the first task's data. Call summary() after train().")
        rows = [("tensor", "shape", "role", "policy", "full")]
        for name, tensor in finished.outlines[finished.store.labels[-1]].model.items():
            role = Role(plan["roles"].get(name, Role.OTHER))
            is_head_vector = role == Role.HEAD and tensor.dim() < 2
            policy = ", ".join(part.treatment for part in self._parts if role in part.roles and not is_head_vector)
            full = f"{fullness[name]:.0%}" if name in fullness else ""
            rows.append((name, "x".join(map(str, tensor.shape)), role, policy or "per task", full))
        lines = aligned(rows)
        kind = "pretrained" if plan["pretrained"] else "random"
        lines.append(f"Tasks: {len(finished.store.tasks)}. The initial weights are taken as {kind}.")
        if self._read_whole_batches is not None:
            how = "in whole batches" if self._read_whole_batches else "sample by sample"
            lines.append(f"The last task was read {how}.")
        return "\n".join(lines)

    def __getstate__(self) -> dict[str, Any]:
        """Between tasks, a pickle holds our state format. In the middle of one it holds the live objects, and only
        this version of the package can read it.
        """
        state = {key: value for key, value in vars(self).items() if key not in _LIVE_OBJECTS}
        if "_engine" not in state:
            return state
        self._engine.store()
        pickle_by_name(self._strategy.optimizer)
        if self._engine.open_label is not None:
            return dict(vars(self))
        extra = [type(part).__name__ for part in self.extra_parts]
        blank = {name: blank for name, blank in self._parts.blank_states.items() if name in extra}
        return {"_saved": saving.to_pickle(state.pop("_engine")), "_blank_states": blank, **state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = plugin_from_0_2(state) if "_learner" in state else dict(state)
        saved, blank_states = state.pop("_saved", None), state.pop("_blank_states", {})
        if any(declared.name == "centred" for declared in fields(self)):
            state.setdefault("centred", False)  # A checkpoint of 0.3 or earlier goes on under its own rule.
        self.__dict__.update(state)
        if "_parts" not in state:
            self._build_parts()
            self._parts.blank_states |= blank_states  # The extra parts come with their states.
            self._unpickle_engine(state.get("_strategy"), saved)

    def _unpickle_engine(self, strategy: Any, saved: dict[str, Any] | None) -> None:
        """The strategy may not have its attributes yet, so the plugin attaches itself only when it is next used."""
        if saved is not None:
            self._strategy, self._engine = strategy, saving.from_pickle(saved, self._parts, self.infer_task)

    def _build_parts(self) -> None:
        routing = [] if self.infer_task is False else [FitRouter(self.router_size)]
        self._parts = PartList([*self.parts(), *routing, *self.extra_parts])

    def _between_tasks(self, strategy: Any, action: str) -> Engine:
        if "_engine" in vars(self):
            self._engine.store()
            if self._engine.open_label is not None:
                raise InputError(f"A strategy cannot {action} while it trains. Call {action}() between tasks.")
        return self._attach(strategy)

    @property
    def _finished(self) -> FinishedTasks:
        if "_engine" not in vars(self):
            return FinishedTasks(Store(torch.device("cpu")), ModelCall(nn.Identity()))
        self._engine.store()
        return self._engine.finished

    @property
    def _plan(self) -> Plan | None:
        return self._engine.plan if "_engine" in vars(self) else None

    @property
    def _name(self) -> str:
        """The name of the class that lists the parts, so that a subclass which only adds to it opens its files."""
        return next(kind.__name__ for kind in type(self).__mro__ if "parts" in vars(kind)).removesuffix("Plugin")

    @property
    def _arguments(self) -> dict[str, Any]:
        """The arguments that a file can hold."""
        given = {declared.name: getattr(self, declared.name) for declared in fields(self)}
        scalars = (bool, int, float, str, type(None))
        items = {name: value if type(value) is list else [value] for name, value in given.items()}
        return {n: v for n, v in given.items() if n != "extra_parts" and all(type(i) in scalars for i in items[n])}

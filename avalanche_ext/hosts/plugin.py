"""The base class of every method: what describes it, the arguments that all share, and how it is pickled."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar

import torch
from torch import nn

from avalanche_ext.arguments import FLAG, Flag, check_fields, or_none, whole
from avalanche_ext.compat.old_checkpoints import plugin_from_0_2
from avalanche_ext.compat.pickling import PickledByPublicName
from avalanche_ext.engine import saving
from avalanche_ext.engine.attempt import Attempt
from avalanche_ext.engine.engine import Engine
from avalanche_ext.engine.new_classes import NewClasses
from avalanche_ext.engine.part import Part, PartList
from avalanche_ext.engine.routing import FitRouter
from avalanche_ext.errors import InputError
from avalanche_ext.hosts.endings import Endings
from avalanche_ext.hosts.hooks import Hooks
from avalanche_ext.hosts.hosting import make_host
from avalanche_ext.hosts.learnt import LearntTasks
from avalanche_ext.hosts.other_plugins import OtherPlugins
from avalanche_ext.inspection.calling import ModelCall
from avalanche_ext.inspection.roles import Plan
from avalanche_ext.serving.finished import FinishedTasks
from avalanche_ext.store.tasks import Store

MAX_ROUTER_SIZE = 20_000
_LIVE_OBJECTS = ("_parts", "_host", "_dispatcher", "_endings")
RouterSize = Annotated[int, whole(f"a whole number from 1 to {MAX_ROUTER_SIZE}", lambda n: 1 <= n <= MAX_ROUTER_SIZE)]


@dataclass(kw_only=True, eq=False, repr=False)
class Arguments:
    """Those of every method. A method's plugin and its strategy both inherit its own, so each is declared once."""

    pretrained: Annotated[bool | None, or_none(FLAG)] = None
    allow_revisit: Flag = False
    infer_task: Annotated[bool | None, or_none(FLAG)] = None
    router_size: RouterSize = 4000
    extra_parts: Sequence[Part] = ()


@dataclass(kw_only=True, eq=False)
class MethodPlugin(PickledByPublicName, Arguments, LearntTasks, Hooks):
    """A method is a dataclass whose fields are its arguments, and whose `parts` do the work.

    `ContinualStrategy` describes the arguments that all share. The command line also reads these:

    :cvar title: Its name in tables and figures. By default that of its strategy's class.
    :cvar paper: The protocol that `--protocol paper` gives it.
    :cvar needs_task_labels: If so, it has a head per task under every protocol, and the router on a stream without any.
    :cvar search: By argument, the range that `--tune` draws from. The optimizer and its rate are searched too.
    :cvar departures: By argument, the values that leave its paper's method. A row with one says so in its name.
    :cvar additions: What it adds to its paper by default, each with the arguments that take that out again.
    """

    paper: ClassVar[str] = "osn-paper"
    search: ClassVar[dict[str, Any]] = {}
    departures: ClassVar[dict[str, list[Any]]] = {}
    additions: ClassVar[dict[str, dict[str, Any]]] = {}

    def __post_init__(self) -> None:
        check_fields(self)
        self._build_parts()

    def parts(self) -> list[Part]:
        raise NotImplementedError

    def load(self, path: saving.PathLike, strategy: Any) -> None:
        """Puts a saved state on `strategy`, which has this plugin. A file that is refused leaves it as it was."""
        saving.load(self._between_tasks(strategy, "load"), self._name, self._arguments, path)
        self._endings = Endings()

    def _forget(self, label: int) -> None:
        engine = self._between_tasks(self._strategy, "forget")
        others = OtherPlugins(self._strategy)
        try:
            others.forget(label, self._tasks_by_experience, engine.infers_task)
            engine.forget(label)
        except BaseException:
            others.restore()
            raise
        others.drop_records_of_removed_weights(label)
        self._endings.forget(label)

    def __getstate__(self) -> dict[str, Any]:
        """Between tasks, a pickle holds our state format. In the middle of one it holds the live objects, and only
        this version of the package can read it.
        """
        self._committed()
        state = {key: value for key, value in vars(self).items() if key not in _LIVE_OBJECTS or self._open_attempt}
        if "_engine" not in state or self._open_attempt:
            return state
        extra = [type(part).__name__ for part in self.extra_parts]
        blank = {name: blank for name, blank in self._parts.blank_states.items() if name in extra}
        return {"_saved": saving.to_pickle(state.pop("_engine")), "_blank_states": blank, **state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = plugin_from_0_2(state) if "_learner" in state else dict(state)
        saved, blank_states = state.pop("_saved", None), state.pop("_blank_states", {})
        if any(declared.name == "centred" for declared in fields(self)):
            state.setdefault("centred", False)  # A checkpoint of 0.3 or earlier goes on under its own rule.
        self.__dict__.update(state)
        make_host(state.get("_strategy"))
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
        self._parts = PartList([*self.parts(), *routing, *self.extra_parts, NewClasses()])

    def _between_tasks(self, strategy: Any, action: str) -> Engine:
        self._committed()
        if self._open_attempt:
            raise InputError(f"A strategy cannot {action} while it trains. Call {action}() between tasks.")
        return self._attach(strategy)

    @property
    def _finished(self) -> FinishedTasks:
        if "_engine" not in vars(self):
            return FinishedTasks(Store(torch.device("cpu")), ModelCall(nn.Identity()))
        return self._engine.finished

    @property
    def _open_attempt(self) -> Attempt | None:
        return self._engine.open_attempt if "_engine" in vars(self) else None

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

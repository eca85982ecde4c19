"""A strategy is Avalanche's SupervisedTemplate, our faster loop, and a method's plugin."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import InitVar, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn

from avalanche_ext.arguments import COUNT, checked, or_none, whole
from avalanche_ext.compat.default_evaluator import default_evaluator
from avalanche_ext.compat.old_checkpoints import strategy_from_0_1
from avalanche_ext.compat.pickling import PickledByPublicName
from avalanche_ext.engine.saving import PathLike
from avalanche_ext.errors import InputError, require
from avalanche_ext.hosts import own_loop, protecting, scoring
from avalanche_ext.hosts.hosting import Hosting
from avalanche_ext.hosts.learnt import LearntTasks
from avalanche_ext.hosts.loop import Loop
from avalanche_ext.hosts.new_task import as_experience, experience_of, labelled, progress_bar
from avalanche_ext.hosts.plugin import Arguments, MethodPlugin
from avalanche_ext.inspection.classes import Label

DESCRIPTION = ("paper", "needs_task_labels", "search", "departures", "additions")

if TYPE_CHECKING:

    @dataclass(kw_only=True)
    class Template(SupervisedTemplate):
        """With this, an editor shows the loop's arguments beside those of a strategy that is a dataclass."""

        model: InitVar[nn.Module]
        optimizer: InitVar[torch.optim.Optimizer]
        criterion: InitVar[Callable[..., Tensor] | None] = nn.CrossEntropyLoss()
        train_mb_size: InitVar[int] = 1
        train_epochs: InitVar[int] = 1
        eval_mb_size: InitVar[int | None] = None
        device: InitVar[str | torch.device] = "cpu"
        plugins: InitVar[Sequence[Any] | None] = None
        evaluator: InitVar[Any] = default_evaluator
        eval_every: InitVar[int] = -1
        peval_mode: InitVar[Literal["experience", "epoch", "iteration"]] = "epoch"
        seed: InitVar[int | None] = None
else:
    Template = SupervisedTemplate


def _taking(plugin_type: type[MethodPlugin]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Makes a constructor build the strategy's plugin. Avalanche refuses a keyword that no `__init__` names, so the
    plugin's arguments join the signature.
    """

    def decorate(init: Callable[..., None]) -> Callable[..., None]:
        def __init__(self: Any, **kwargs: Any) -> None:
            if "method" not in kwargs:
                own = inspect.signature(self.plugin_type).parameters.keys() & kwargs.keys()
                kwargs["method"] = self.plugin_type(**{name: kwargs.pop(name) for name in own})
            init(self, **kwargs)

        this, *others = inspect.signature(init).parameters.values()
        declared = inspect.signature(plugin_type).parameters.values()
        vars(__init__)["__signature__"] = inspect.Signature([this, *declared, *others])
        return __init__

    return decorate


class ContinualStrategy(PickledByPublicName, LearntTasks, Hosting, Loop, Template):
    """The base class of every strategy. A subclass names its `plugin_type`, and then takes that plugin's arguments.

    Every strategy also takes the arguments of Avalanche's SupervisedTemplate: `model`, `optimizer`, `criterion`,
    `train_mb_size`, `train_epochs`, `eval_mb_size` (by default `train_mb_size`), `device`, `plugins`, `evaluator`,
    `eval_every` and `peval_mode`. And it takes these:

    :param seed: Fixes batch order, dropout and new heads. By default it is drawn from torch's global generator.
    :param pretrained: Whether the model's initial weights are worth keeping. By default this is detected.
    :param allow_revisit: Finished tasks may be trained further without a warning. A second experience with label 0 is
        then task 0 again, and not a stream without labels.
    :param infer_task: Make each experience a task, whatever its label, and find each input's task when predicting.
        By default this happens if the first experience comes from a stream without task labels, unless the method
        needs none.
    :param router_size: With `infer_task`, how many features the task is found by. Training needs 2 × router_size²
        bytes, which is 32 MB by default.
    :param extra_parts: Further parts, which run after the method's own.
    """

    plugin_type: ClassVar[type[MethodPlugin]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if "plugin_type" in vars(cls):
            _warn_of_missing_dataclass(cls.plugin_type)
            for name in {*DESCRIPTION, *getattr(cls, "__dataclass_fields__", ())} - vars(cls).keys():
                setattr(cls, name, _OfPlugin(name))
            if "__init__" not in vars(cls):
                cls.__init__ = _taking(cls.plugin_type)(_calling_base_of(cls))  # type: ignore[method-assign]
            if cls.__doc__:  # so that `help` shows every argument
                base = next(base for base in cls.__mro__[1:] if issubclass(base, ContinualStrategy) and base.__doc__)
                common = inspect.cleandoc(base.__doc__ or "").partition("\n\n")[2]
                cls.__doc__ = f"{inspect.cleandoc(cls.__doc__)}\n\n{common}"
        super().__init_subclass__(**kwargs)

    @_taking(MethodPlugin)
    def __init__(
        self,
        *,
        method: MethodPlugin,
        seed: int | None = None,
        plugins: Sequence[Any] | None = None,
        eval_mb_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("evaluator", default_evaluator)
        super().__init__(seed=seed, plugins=[method, *(plugins or ())], eval_mb_size=eval_mb_size, **kwargs)
        for name in ("train_epochs", "train_mb_size", "eval_mb_size"):
            setattr(self, name, checked(name, getattr(self, name), COUNT))
        self.method: Any = method
        method._attach(self)

    def learn(
        self,
        dataset: Any,
        task: Label | None = None,
        collate_fn: Callable[..., Any] | None = None,
        validation: Any = None,
        patience: int | None = None,
    ) -> Any:
        """Trains one task from a plain dataset, and returns its name or number.

        :param dataset: Its samples are (x, y), or dicts with `labels` among their keys. Labels may be text. The task
            gets a head of its own size, and `classes(task)` says what each column of its logits stands for.
        :param task: A name or a number. Without one, the task gets the next free number or, after `protect`, the
            protected model is updated.
        :param collate_fn: Turns a list of samples into a batch, for example by padding them.
        :param validation: Samples of the same form that are not trained on. A method that holds samples out takes
            these instead, and `eval_every` logs the metrics on them.
        :param patience: Stop after this many epochs without a lower loss on `validation`.
        """
        if checked("patience", patience, or_none(COUNT)) and validation is None:
            raise InputError("Early stopping needs samples to judge by. Give them as validation=…")
        experience, _ = experience_of(self, dataset, task, collate_fn, in_own_loop=False)
        held_out, _ = self._validation_stream(experience, validation, collate_fn)
        with ExitStack() as stack:
            stack.enter_context(self._as_ordinary_model(experience))
            stack.enter_context(progress_bar(self, experience.naming.name or experience.task_label))
            if patience:
                self.plugins.append(stopping := scoring.StopEarly(held_out[0].dataset, int(patience)))
                stack.callback(self.plugins.remove, stopping)
            self.train(experience, [held_out] if held_out else None)
        return self.finished_tasks()[-1]

    @contextmanager
    def learning(
        self,
        dataset: Any,
        task: Label | None = None,
        steps: int | None = None,
        collate_fn: Callable[..., Any] | None = None,
        validation: Any = None,
    ) -> Iterator[Any]:
        """As `learn`, but inside this block your own loop or a `transformers.Trainer` trains `strategy.model`, or you
        load weights into it. Leaving the block stores the task, and an exception undoes it.

        It gives `dataset` with each label as the number of its column. Whole-number labels stay as they are. With
        `validation`, it gives a pair of both, numbered alike.

        :param steps: How many steps your optimizer will take.
        """
        steps = None if steps is None else checked("steps", steps, whole("a whole number from 0", lambda n: n >= 0))
        experience, numbered = experience_of(self, dataset, task, collate_fn, in_own_loop=True)
        held_out, validation = self._validation_stream(experience, validation, collate_fn)
        with self._as_ordinary_model(experience), own_loop.learning(self, experience, steps, held_out):
            yield (numbered, validation) if held_out else numbered

    def protect(self, dataset: Any, collate_fn: Callable[..., Any] | None = None) -> None:
        """Says that the model knows this data already, and must go on knowing it. Nothing is trained.

        From then on, `learn` without a task updates this one model, and each update is protected in turn.

        :param dataset: Inputs of the old data. Labels are not needed, and not read.
        """
        protecting.protect(self, dataset, collate_fn)

    def imitation_loss(self) -> Tensor:
        """Inside `learning` on a protected model, add this to the loss of every step. `learn` does so by itself."""
        engine = self.method._attach(self)
        if engine.task is None or engine.imitation is None or engine.task.label != engine.protected_task:
            raise InputError("There is no update to add this to. Call protect(), and then this inside `learning`.")
        return engine.imitation.loss(engine.task)

    def evaluate(
        self, dataset: Any, task: Label | None = None, collate_fn: Callable[..., Any] | None = None
    ) -> dict[str, Any]:
        """The `accuracy`, from 0 to 1, and the mean `loss` on samples as `learn` takes them. Nothing is logged.

        :param task: It can be left out if there is one task or a router. Before the first task, and
            inside `learning`, leaving it out scores the model as it is.
        """
        return scoring.evaluate(self, dataset, task, collate_fn)

    def load(self, path: PathLike) -> None:
        """Takes on a saved state, in place. A file that is refused leaves the strategy as it was."""
        self.method.load(path, self)

    @property
    def _plugin(self) -> MethodPlugin:
        return self.method

    def _validation_stream(
        self, experience: Any, dataset: Any, collate_fn: Callable[..., Any] | None
    ) -> tuple[list[Any], Any]:
        """The stream has one experience, or none without a `dataset`. Beside it comes the numbered dataset."""
        if dataset is None:
            return [], None
        require(hasattr(dataset, "__len__"), "validation", dataset, "a dataset of samples")
        engine, task, naming = self.method._engine, experience.task_label, experience.naming
        if not len(numbered := scoring.in_columns_of(engine, naming.classes, dataset, "Validation leaves them out.")):
            raise InputError("No validation sample has a label that the task has. Label both datasets alike.")
        return [as_experience(engine, labelled(numbered, task, collate_fn), task, naming, "validation")], numbered

    def _as_ordinary_model(self, experience: Any) -> AbstractContextManager[None]:
        is_update = experience.task_label == self.method._engine.protected_task
        return protecting.keeping_modes(self.model) if is_update else nullcontext()

    def _experiences_to_train(self, experiences: list[Any]) -> Iterator[Any]:
        """Tasks that arrive together are learnt in turn. Finished ones among new ones count as replay."""
        for experience in experiences:
            parts = self._task_labels.by_task(experience)
            for part in [part for label, part in parts.items() if label not in self.method._finished] or parts.values():
                yield part
                self.method._engine.warn_of_late_change()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(strategy_from_0_1(self, state) if "method_plugins" in state else state)


@dataclass
class _OfPlugin:
    """Without it, a strategy would show an argument's default in place of its value."""

    name: str

    def __get__(self, strategy: Any, kind: Any) -> Any:
        return getattr(kind.plugin_type if strategy is None else strategy.method, self.name)


def _warn_of_missing_dataclass(plugin_type: type[MethodPlugin]) -> None:
    """Without the decorator, its arguments would only be constants."""
    declared = [name for name, kind in inspect.get_annotations(plugin_type).items() if "ClassVar" not in str(kind)]
    if declared and "__init__" not in vars(plugin_type):
        warnings.warn(f"{plugin_type.__name__} needs @dataclass(kw_only=True) to take {declared[0]}.", stacklevel=3)


def _calling_base_of(cls: Any) -> Callable[..., None]:
    """The constructors of the dataclasses that only declare arguments are passed over."""
    base = cls.__mro__[1]
    last: Any = Arguments if issubclass(base, Arguments) and not issubclass(base, ContinualStrategy) else cls
    return lambda self, **kwargs: super(last, self).__init__(**kwargs)

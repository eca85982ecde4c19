"""A strategy is Avalanche's SupervisedTemplate, our faster loop, and a method's plugin."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, Required, TypedDict

import torch
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn

from avalanche_ext.arguments import COUNT, checked, whole
from avalanche_ext.compat.default_evaluator import default_evaluator
from avalanche_ext.compat.old_checkpoints import strategy_from_0_1
from avalanche_ext.compat.pickling import PickledByPublicName
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.saving import PathLike
from avalanche_ext.hosts import own_loop
from avalanche_ext.hosts.loop import Loop
from avalanche_ext.hosts.new_task import experience_of, progress_bar
from avalanche_ext.hosts.plugin import MethodPlugin
from avalanche_ext.inspection.nests import Nest
from avalanche_ext.serving.finished import Label


class CommonArguments(TypedDict, total=False):
    """The arguments of every strategy. `ContinualStrategy` describes them."""

    model: Required[nn.Module]
    optimizer: Required[torch.optim.Optimizer]
    criterion: Callable[..., Tensor] | None
    train_mb_size: int
    train_epochs: int
    eval_mb_size: int | None
    device: str | torch.device
    plugins: Sequence[Any] | None
    evaluator: Any
    eval_every: int
    peval_mode: Literal["experience", "epoch", "iteration"]
    seed: int | None
    pretrained: bool | None
    allow_revisit: bool
    infer_task: bool | None
    router_size: int
    extra_parts: Sequence[Part]


class ContinualStrategy(PickledByPublicName, Loop, SupervisedTemplate):
    """The base class of every strategy. A subclass names its `plugin_type`, and then takes that plugin's arguments.

    Every strategy also takes the arguments of Avalanche's SupervisedTemplate: `model`, `optimizer`, `criterion`,
    `train_mb_size`, `train_epochs`, `eval_mb_size` (by default `train_mb_size`), `device`, `plugins`, `evaluator`,
    `eval_every` and `peval_mode`. And it takes these:

    :param seed: Fixes batch order, dropout and new heads. By default it is drawn from torch's global generator.
    :param pretrained: Whether the model's initial weights are worth keeping. By default this is detected.
    :param allow_revisit: Finished tasks may be trained further without a warning. A second experience with label 0 is
        then task 0 again, and not a stream without labels.
    :param infer_task: Make each experience a task, whatever its label, and find each input's task when predicting.
        By default this happens if the first experience comes from a stream without task labels, except under GPM.
    :param router_size: With `infer_task`, how many features the task is found by. Training needs 2 × router_size²
        bytes, which is 32 MB by default.
    :param extra_parts: Further parts, which run after the method's own.
    """

    plugin_type: ClassVar[type[MethodPlugin]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if "plugin_type" in vars(cls) and "__init__" not in vars(cls):
            cls.__init__ = _constructor(cls)  # type: ignore[method-assign]
        if "plugin_type" in vars(cls) and cls.__doc__:  # so that `help` shows every argument
            common = inspect.cleandoc(ContinualStrategy.__doc__ or "").partition("\n\n")[2]
            cls.__doc__ = f"{inspect.cleandoc(cls.__doc__)}\n\n{common}"
        super().__init_subclass__(**kwargs)

    def __init__(
        self,
        *,
        method: MethodPlugin | None = None,
        method_arguments: Mapping[str, Any] | None = None,
        seed: int | None = None,
        pretrained: bool | None = None,
        allow_revisit: bool = False,
        infer_task: bool | None = None,
        router_size: int = 4000,
        extra_parts: Sequence[Part] = (),
        plugins: Sequence[Any] | None = None,
        eval_mb_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Our subclasses give their `locals()` as `method_arguments`, from which the plugin takes those it declares."""
        if method is None:
            given, declared = {**locals(), **(method_arguments or {})}, inspect.signature(self.plugin_type).parameters
            method = self.plugin_type(**{name: given[name] for name in declared if name in given})
        kwargs.setdefault("evaluator", default_evaluator)
        super().__init__(seed=seed, plugins=[method, *(plugins or ())], eval_mb_size=eval_mb_size, **kwargs)
        for name in ("train_epochs", "train_mb_size", "eval_mb_size"):
            setattr(self, name, checked(name, getattr(self, name), COUNT))
        self.method = method
        method._attach(self)

    def learn(self, dataset: Any, task: Label | None = None, collate_fn: Callable[..., Any] | None = None) -> Any:
        """Trains one task from a plain dataset, and returns its name or number.

        :param dataset: Its samples are (x, y), or dicts with `labels` among their keys. Labels may be text. The task
            gets a head of its own size, and `classes(task)` says what each column of its logits stands for.
        :param task: A name or a number. Without one, the task gets the next free number.
        :param collate_fn: Turns a list of samples into a batch, for example by padding them.
        """
        experience, _ = experience_of(self, dataset, task, collate_fn, in_own_loop=False)
        with progress_bar(self, experience.naming.name or experience.task_label):
            self.train(experience)
        return self.finished_tasks()[-1]

    @contextmanager
    def learning(
        self,
        dataset: Any,
        task: Label | None = None,
        steps: int | None = None,
        collate_fn: Callable[..., Any] | None = None,
    ) -> Iterator[Any]:
        """As `learn`, but inside this block your own loop or a `transformers.Trainer` trains `strategy.model`, or you
        load weights into it. Leaving the block stores the task, and an exception undoes it.

        It gives `dataset` with each label as the number of its column. Whole-number labels stay as they are.

        :param steps: How many steps your optimizer will take.
        """
        steps = None if steps is None else checked("steps", steps, whole("a whole number from 0", lambda n: n >= 0))
        experience, numbered = experience_of(self, dataset, task, collate_fn, in_own_loop=True)
        with own_loop.learning(self, experience, steps):
            yield numbered

    def classes(self, task: Label | None = None) -> list[Any]:
        """What each column of a task's logits stands for. With `infer_task` and no task, those of `predict(x)`."""
        return self.method.classes(task)

    def predict(self, x: Nest, task: Label | Sequence[Label] | Tensor | None = None) -> Tensor:
        """The logits of a finished task, or of one task per row. With `infer_task` and no task, the log-probabilities
        of all classes seen. It is safe from many threads, also while a task trains.
        """
        return self.method.predict(x, task)

    def task_probabilities(self, x: Nest) -> Tensor:
        """With `infer_task`: for each row, how likely each of `finished_tasks()` is."""
        return self.method.task_probabilities(x)

    def finished_tasks(self) -> list[Any]:
        """Their names or, where they have none, their numbers. The latest comes last."""
        return self.method.finished_tasks()

    def export(self, task: Label) -> nn.Module:
        """A finished task as a plain module in evaluation mode, which needs neither this package nor Avalanche."""
        return self.method.export(task)

    def save(self, path: PathLike, inference_only: bool = False, frozen_weights: bool | None = None) -> None:
        """Writes the finished tasks to one file. Being killed meanwhile leaves the old file or the new.

        :param inference_only: Leave out the samples and bases that only further training needs.
        :param frozen_weights: If false, the file names frozen weights by checksum, and takes them from the model that
            it is loaded into. By default they are left out only of a pretrained model's file for inference.
        """
        self.method.save(path, inference_only, frozen_weights)

    def load(self, path: PathLike) -> None:
        """Takes on a saved state, in place. A file that is refused leaves the strategy as it was."""
        self.method.load(path, self)

    def forget(self, task: Label) -> None:
        """Removes a task and its samples, and frees what only it used. No other task changes."""
        self.method.forget(task)

    def inference_bytes(self) -> int:
        """All that must be stored to predict on every task, as it is really encoded."""
        return self.method.inference_bytes()

    def training_bytes(self) -> int:
        """All that learning one more task needs, which includes the initial weights, bases and kept samples."""
        return self.method.training_bytes()

    def fullness(self) -> dict[str, float]:
        """For each weight that tasks share, the part that finished tasks have used up."""
        return self.method.fullness()

    def summary(self) -> str:
        """A table of what happens to each parameter and buffer, and of how full each layer is."""
        return self.method.summary()

    # What we change in Avalanche's template

    def train(self, experiences: Any, eval_streams: Any = None, **kwargs: Any) -> dict[str, Any]:
        self.method._attach(self)
        self.method._require_no_own_loop()
        with self.method._undoing_on_error():
            return super().train(experiences, eval_streams, **kwargs)

    def eval(self, exp_list: Any, **kwargs: Any) -> dict[str, Any]:
        self.method._attach(self)
        return super().eval(exp_list, **kwargs)

    def _experiences_to_train(self, experiences: list[Any]) -> Iterator[Any]:
        """Tasks that arrive together are learnt in turn. Finished ones among new ones count as replay."""
        for experience in experiences:
            parts = self._task_labels.by_task(experience)
            for part in [part for label, part in parts.items() if label not in self.method._finished] or parts.values():
                self.method._take_back_if_retried(part.dataset)  # before the clock seeds the task
                yield part
                self.method._engine.warn_of_late_change()

    def check_model_and_optimizer(self, **kwargs: Any) -> None:
        """The engine gives the optimizer its parameters. Avalanche would add those that the user left out."""
        self.model_adaptation()

    def model_adaptation(self, model: Any = None) -> nn.Module:
        """Evaluation grows no head, since it runs on copies of the model."""
        return super().model_adaptation(model) if self.is_training else self.model

    def forward(self) -> Nest:
        """A subclass's own `forward` is called for one task at a time, so its `super()` needs no dispatching."""
        return self.method._dispatcher.forward() if self.method._host.calls_model_directly else super().forward()

    def criterion(self) -> Any:
        return self.method._dispatcher.criterion(super().criterion)

    def _eval_exp(self, **kwargs: Any) -> None:
        with self.method._dispatcher.evaluating():
            super()._eval_exp(**kwargs)

    def __getstate__(self) -> dict[str, Any]:
        """The plugin pickles all that has been learnt, and gives the strategy these two again when it attaches."""
        self.finished_tasks()  # This stores a task that is trained, which may change the model.
        return {key: value for key, value in super().__getstate__().items() if key not in ("runner", "_task_labels")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(strategy_from_0_1(self, state) if "method_plugins" in state else state)


def _constructor(cls: Any) -> Callable[..., None]:
    """For a user's strategy that only names its plugin. Avalanche refuses a keyword that no `__init__` names, so the
    plugin's arguments join the signature.
    """
    own = inspect.signature(cls.plugin_type).parameters

    def __init__(self: Any, **kwargs: Any) -> None:
        if "method" not in kwargs:
            kwargs["method"] = cls.plugin_type(**{name: kwargs.pop(name) for name in own if name in kwargs})
        super(cls, self).__init__(**kwargs)

    this, rest = inspect.signature(__init__).parameters.values()
    vars(__init__)["__signature__"] = inspect.Signature([this, *own.values(), rest])
    return __init__

"""A strategy is SupervisedTemplate, our loop, and a method's plugin."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn

from avalanche_ext.arguments import COUNT, checked
from avalanche_ext.inspection.nests import Nest
from avalanche_ext.plugins.method import MethodPlugin
from avalanche_ext.plugins.saving import PathLike
from avalanche_ext.training.loop import Loop


class ContinualStrategy(Loop, SupervisedTemplate):
    """A subclass names its `plugin_type`. It then takes that plugin's arguments, all of SupervisedTemplate's, and:

    :param seed: fixes batch order, dropout and new heads. By default it is drawn from torch's global generator.
    """

    plugin_type: ClassVar[type[MethodPlugin]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if "plugin_type" in vars(cls) and "__init__" not in vars(cls):
            cls.__init__ = _constructor(cls)  # type: ignore[method-assign]
        super().__init_subclass__(**kwargs)

    def __init__(
        self,
        *,
        method: MethodPlugin,
        seed: int | None = None,
        plugins: Sequence[Any] | None = None,
        eval_mb_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(seed=seed, plugins=[method, *(plugins or ())], eval_mb_size=eval_mb_size, **kwargs)
        for name in ("train_epochs", "train_mb_size", "eval_mb_size"):
            setattr(self, name, checked(name, getattr(self, name), COUNT))
        self.method = method
        method._attach(self)

    def __getstate__(self) -> dict[str, Any]:
        self.method.__getstate__()  # A task that is trained is stored first.
        return super().__getstate__()

    def predict(self, x: Nest, task: int | Sequence[int] | Tensor | None = None) -> Tensor:
        """The logits of a finished task, or of one per row. With `infer_task` and no task, log-probabilities of all
        classes seen. Safe from many threads, also while a task trains.
        """
        return self.method.predict(x, task)

    def task_probabilities(self, x: Nest) -> Tensor:
        """With `infer_task`: for each row, how likely each of `finished_tasks()` is."""
        return self.method.task_probabilities(x)

    def finished_tasks(self) -> list[int]:
        return self.method.finished_tasks()

    def export(self, task: int) -> nn.Module:
        """A finished task as a plain module in evaluation mode, which needs neither this package nor Avalanche."""
        return self.method.export(task)

    def save(self, path: PathLike, inference_only: bool = False, frozen_weights: bool | None = None) -> None:
        """Being killed leaves the old file or the new. With `inference_only` the file holds no samples and no bases.
        Without `frozen_weights` it names those by checksum, and takes them from the model when it is loaded. By
        default they are left out only of a pretrained model's file for inference.
        """
        self.method.save(path, inference_only, frozen_weights)

    def load(self, path: PathLike) -> None:
        """Take on a saved state, in place. A file that is refused leaves the strategy as it was."""
        self.method.load(path, self)

    def forget(self, task: int) -> None:
        """Remove a task and its samples, and free what only it used. No other task changes."""
        self.method.forget(task)

    def inference_bytes(self) -> int:
        return self.method.inference_bytes()

    def training_bytes(self) -> int:
        return self.method.training_bytes()

    def fullness(self) -> dict[str, float]:
        return self.method.fullness()

    def summary(self) -> str:
        return self.method.summary()

    def check_model_and_optimizer(self, **kwargs: Any) -> None:
        self.model_adaptation()

    def _experiences_to_train(self, experiences: list[Any]) -> Iterator[Any]:
        """Tasks that arrive together are learnt in turn. Finished ones among new ones count as replay."""
        for experience in experiences:
            parts = self.runner.by_task(experience)
            yield from [part for label, part in parts.items() if label not in self.method._finished] or parts.values()


def _constructor(cls: Any) -> Callable[..., None]:
    """Avalanche refuses a keyword that no `__init__` names, so the plugin's arguments join the signature."""
    own = inspect.signature(cls.plugin_type).parameters

    def __init__(self: Any, **kwargs: Any) -> None:
        if "method" not in kwargs:
            kwargs["method"] = cls.plugin_type(**{name: kwargs.pop(name) for name in own if name in kwargs})
        super(cls, self).__init__(**kwargs)

    this, rest = inspect.signature(__init__).parameters.values()
    vars(__init__)["__signature__"] = inspect.Signature([this, *own.values(), rest])
    return __init__

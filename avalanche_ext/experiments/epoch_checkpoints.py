"""Save a strategy between two epochs of a task, and take that task up again exactly where it stood.

A state file holds only finished tasks. In the middle of one, the optimizer and every plugin have state too, so the
whole strategy is pickled. Such a file is of use only to the run that wrote it, whose key names the package's version.
"""

import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from avalanche.core import SupervisedPlugin

from avalanche_ext.core.seeding import random_state, set_random_state
from avalanche_ext.experiments.pickles import load_pickle, save_pickle

SAVE_WITHIN_SECONDS = 300


class EpochCheckpoints(SupervisedPlugin):
    """Trains one task, and saves to `path` before any epoch that would end too long after the last save.

    `rebuilt` lists the objects that a resumed run makes anew, such as the stream. They stay out of the file.
    `notes` are saved with the strategy, and `seconds` is the time that the task has trained for in all.
    """

    def __init__(self, path: Path, rebuilt: Sequence[object], notes: dict[str, Any]) -> None:
        super().__init__()
        self.path, self.notes, self.seconds = path, notes, 0.0
        self._rebuilt = list(rebuilt)
        self._place: dict[str, Any] | None = None  # where a loaded strategy stood
        self._put_back: dict[str, Any] = {}
        self._can_save = True

    def load(self) -> Any:
        """The saved strategy. `train` then goes on with its task."""
        strategy, self._place, self.notes, self.seconds = load_pickle(self.path, self._rebuilt)
        return strategy

    def train(self, strategy: Any, experience: Any, unsaved_plugins: Sequence[Any], **kwargs: Any) -> None:
        self._unsaved = [self, *unsaved_plugins]
        if self._place is not None:
            self._skip_what_is_done(strategy)
        self._counted_at = self._saved_at = self._epoch_began = time.perf_counter()
        strategy.plugins.insert(0, self)  # first, so that no other plugin has begun the epoch
        try:
            strategy.train(experience, **kwargs)
        finally:
            strategy.plugins.remove(self)
        self.seconds += time.perf_counter() - self._counted_at

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        now = time.perf_counter()
        expected_end = now + (now - self._epoch_began)
        if self._place is not None:
            self._return_to_place(strategy, self._place)
        elif self._can_save and strategy.clock.train_exp_epochs and expected_end > self._saved_at + SAVE_WITHIN_SECONDS:
            self.seconds += now - self._counted_at
            try:
                self._save(strategy)
            except Exception as error:
                self._can_save = False
                name = type(strategy).__name__
                warnings.warn(f"{name} is not saved within this task, since that failed: {error}", stacklevel=2)
            now = self._counted_at = self._saved_at = time.perf_counter()
        self._epoch_began = now

    def _save(self, strategy: Any) -> None:
        place = {
            "random_state": random_state(strategy.device),
            "modes": [module.training for module in strategy.model.modules()],
        }
        plugins = strategy.plugins
        strategy.plugins = [plugin for plugin in plugins if not any(plugin is unsaved for unsaved in self._unsaved)]
        try:
            save_pickle((strategy, place, self.notes, self.seconds), self.path, self._rebuilt)
        finally:
            strategy.plugins = plugins

    def _skip_what_is_done(self, strategy: Any) -> None:
        """Avalanche cannot enter `train` at an epoch. So its opening steps do nothing, and it counts fewer epochs."""
        skipped = dict.fromkeys(("_before_training", "_before_training_exp"), lambda **kwargs: None)
        remaining = strategy.train_epochs - strategy.clock.train_exp_epochs
        self._put_back = {name: vars(strategy).get(name) for name in (*skipped, "train_epochs", "_stop_training")}
        vars(strategy).update(skipped, train_epochs=remaining)

    def _return_to_place(self, strategy: Any, place: dict[str, Any]) -> None:
        for name, value in self._put_back.items():
            if value is None:
                delattr(strategy, name)
            else:
                setattr(strategy, name, value)
        for module, is_training in zip(strategy.model.modules(), place["modes"], strict=True):
            module.training = is_training
        set_random_state(strategy.device, place["random_state"])
        self._place = None

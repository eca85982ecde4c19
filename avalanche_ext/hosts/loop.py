"""The training and evaluation loop that our strategies and the baselines share."""

from typing import Any

import torch
from torch import Tensor

from avalanche_ext.arguments import Rule, checked
from avalanche_ext.compat.callbacks import listeners
from avalanche_ext.compat.overrides import is_users
from avalanche_ext.core.seeding import private_randomness, seed_globals
from avalanche_ext.datasets.experiences import as_list
from avalanche_ext.engine.runner import ModelRunner, require_finite
from avalanche_ext.hosts.labels import TaskLabels
from avalanche_ext.hosts.loaders import make_loader
from avalanche_ext.hosts.ranks import Ranks
from avalanche_ext.hosts.steps import Steps
from avalanche_ext.inspection.structure import Structure

CHECK_LOSS_EVERY = 256
_SEED = Rule("a number or None", lambda value: type(value) in (int, float, str))


class Loop(Steps):
    """Goes before a SupervisedTemplate among the bases. It fetches whole batches, seeds each experience, stops on a
    NaN, and keeps evaluation from drawing random numbers or growing heads that training would see.
    """

    def __init__(self, *, seed: int | None = None, **kwargs: Any) -> None:
        self.seed = int(torch.randint(2**31, ())) if seed is None else checked("seed", seed, _SEED)
        super().__init__(**kwargs)
        self._runner = ModelRunner(self.model, self.device)
        self._task_labels = TaskLabels(self._runner)
        self._adapted: set[int] = set()
        self._listeners: dict[str, list[Any]] = {}
        self._ranks = Ranks(self.model)
        self._before_growth: Structure | None = None

    @property
    def _seed(self) -> int:
        return self.seed

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_listeners": {}, "_ranks": None}

    def train(self, experiences: Any, eval_streams: Any = None, **kwargs: Any) -> dict[str, Any]:
        experiences = as_list(experiences)
        ranks = Ranks(self.model)
        self.seed = ranks.first_ranks(self.seed, self.device)
        with private_randomness(self.device), self._runner.autocast_in_passes_only(), ranks.own_exchange():
            streams = [experiences] if eval_streams is None else list(eval_streams)
            return super().train(self._experiences_to_train(experiences), streams, **kwargs)

    def eval(self, exp_list: Any, **kwargs: Any) -> dict[str, Any]:
        # Avalanche clears the batch and the loss, which plugins still read after a periodic evaluation.
        kept = {key: getattr(self, key) for key in ("mbatch", "mb_output", "loss")}
        state = self._save_train_state()
        try:
            with private_randomness(self.device, self.seed, "evaluation"), self._task_labels.keeping_place():
                return super().eval(as_list(exp_list), **kwargs)
        except BaseException:
            self._undo_growth()
            self._load_train_state(state)
            raise
        finally:
            for key, value in kept.items():
                setattr(self, key, value)

    def _experiences_to_train(self, experiences: list[Any]) -> Any:
        return experiences

    def _before_training_exp(self, **kwargs: Any) -> None:
        self._stop_training = False  # Left set by a stop in the last epoch, it would skip this experience.
        self._task_labels.enter(self.experience, self.train_mb_size)
        self._runner.start_scaling(is_users(self, "optimizer_step"))
        seed_globals(self.device, self.seed, "experience", self.clock.train_exp_counter)
        super()._before_training_exp(**kwargs)

    def _before_eval_exp(self, **kwargs: Any) -> None:
        self._task_labels.enter(self.experience, self.train_mb_size)
        super()._before_eval_exp(**kwargs)

    def _after_eval_exp(self, **kwargs: Any) -> None:
        super()._after_eval_exp(**kwargs)
        self._undo_growth()

    def _undo_growth(self) -> None:
        if self._before_growth is not None:
            self._before_growth.restore()
            self._before_growth = None

    def _tasks_to_adapt_to(self) -> dict[int, Any]:
        tasks = super()._tasks_to_adapt_to()
        if self.is_training:
            self._adapted.update(tasks)
            return tasks
        if self._before_growth is None and tasks.keys() - self._adapted:
            self._before_growth = Structure(self.model)
        return {label: part for label, part in tasks.items() if label not in self._adapted}

    def make_train_dataloader(self, shuffle: bool = True, drop_last: bool = False, **kwargs: Any) -> None:
        self.dataloader = self._loader(self.train_mb_size, shuffle, drop_last, kwargs, Ranks(self.model))

    def make_eval_dataloader(self, **kwargs: Any) -> None:
        self.dataloader = self._loader(self.eval_mb_size, False, False, kwargs)

    def _loader(
        self, batch_size: int, shuffle: bool, drop_last: bool, given: dict[str, Any], ranks: Ranks | None = None
    ) -> Any:
        options = {key: given[key] for key in ("num_workers", "pin_memory", "persistent_workers") if key in given}
        options = self._obtain_common_dataloader_parameters(**options)
        return make_loader(self.adapted_dataset, batch_size, shuffle, drop_last, ranks, **options)

    def training_epoch(self, **kwargs: Any) -> None:
        self._listeners = listeners(self.plugins)
        self._losses: list[Tensor] = []
        self._ranks = Ranks(self.model)
        with self._ranks.epoch(self.device):
            super().training_epoch(**kwargs)
        self._stop_if_diverged()

    def _stop_if_diverged(self) -> None:
        """A batch whose targets are all ignored has a NaN loss and a zero gradient. That alone is no divergence."""
        if not self._losses:
            return
        losses, self._losses, task = torch.cat(self._losses), [], self._task_labels.default
        bad_share = self._ranks.mean(losses.isfinite().logical_not().float().mean())
        if bad_share > 0:
            statistics = (buffer.nan_to_num(torch.inf, 0, 0) for buffer in self.model.buffers())
            require_finite(task, *self.model.parameters(), *statistics)
        if bad_share == 1 and len(losses) > 1:  # Under float16 such steps are skipped, so the weights stay finite.
            require_finite(task, losses)

    def _notify(self, event: str, kwargs: dict[str, Any]) -> None:
        for callback in self._listeners[event]:
            callback(self, **kwargs)

    def _before_training_iteration(self, **kwargs: Any) -> None:
        self._notify("before_training_iteration", kwargs)

    def _before_forward(self, **kwargs: Any) -> None:
        self._notify("before_forward", kwargs)

    def _after_forward(self, **kwargs: Any) -> None:
        self._notify("after_forward", kwargs)

    def _before_backward(self, **kwargs: Any) -> None:
        self._notify("before_backward", kwargs)

    def _after_backward(self, **kwargs: Any) -> None:
        self._ranks.average_gradients(self.optimizer)
        super()._after_backward(**kwargs)

    def _before_update(self, **kwargs: Any) -> None:
        self._notify("before_update", kwargs)

    def _after_update(self, **kwargs: Any) -> None:
        self._notify("after_update", kwargs)

    def _after_training_iteration(self, **kwargs: Any) -> None:
        self._losses.append(self.loss.detach().flatten())
        if len(self._losses) == CHECK_LOSS_EVERY:
            self._stop_if_diverged()
        self._notify("after_training_iteration", kwargs)

"""Reports a task that ends with a network whose output no longer depends on its input."""

import warnings
from typing import Any

import torch

from avalanche_ext.core.seeding import private_randomness
from avalanche_ext.plugins.base import MethodPlugin, Strategy, sample

CHECKED_SAMPLES = 16


class WarnIfDead(MethodPlugin):
    """Once all of a layer's ReLUs are off, no gradient can revive them, and the finite loss raises no error."""

    def after_training_exp(self, strategy: Strategy, **kwargs: Any) -> None:
        with private_randomness(strategy.device), strategy.showing(strategy.task.label, {}) as forward:
            x, y = sample(strategy.adapted_dataset, CHECKED_SAMPLES, strategy.device)
            logits = forward(x)
        if bool((y != y[:1]).any()) and torch.allclose(logits, logits[:1]):
            warnings.warn(
                f"Task {strategy.task_name()} ended with the same output for {len(x)} random samples, so it predicts "
                "at chance. Unless its inputs are all alike, a layer's units have died. Lower the learning rate "
                "(with masks, `score_lr` too), or add normalisation layers.",
                stacklevel=2,
            )

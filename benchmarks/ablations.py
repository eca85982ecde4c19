"""Variants that switch off a part which has no argument of its own."""

import random
from typing import Any

from avalanche_ext import STIL, STILPlus
from avalanche_ext.plugins.base import find_plugin
from avalanche_ext.plugins.detector import SimilarTasks
from avalanche_ext.plugins.rounded_changes import RoundedChanges


class _RoundedAtTheEnd(RoundedChanges):
    def after_update(self, strategy: Any, **kwargs: Any) -> None:
        pass


class RoundLast(STILPlus):
    """Rounds a task's change once training is over, and never trains through the rounding."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        rounding = find_plugin(self.method_plugins, RoundedChanges)
        rounding.__class__ = _RoundedAtTheEnd


class _ChosenAtRandom(SimilarTasks):
    def choose(self, ranked: list[int]) -> list[int]:
        return random.sample(ranked, min(self.top_k, len(ranked)))


class RandomTasks(STIL):
    """Opens the subspaces of `top_k` random earlier tasks, not of the nearest."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        find_plugin(self.method_plugins, SimilarTasks).__class__ = _ChosenAtRandom

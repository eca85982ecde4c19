"""Variants that switch off a part which has no argument of its own."""

import random

from avalanche_ext import STIL, STILPlus
from avalanche_ext.methods.stil.detector import SimilarTasks
from avalanche_ext.parts import CurrentTask, Part, RoundedChanges
from avalanche_ext.plugins import STILPlugin, STILPlusPlugin


def _recast(parts: list[Part], variant: type[Part]) -> list[Part]:
    for part in parts:
        if type(part) is variant.__base__:
            part.__class__ = variant
    return parts


class _RoundedAtTheEnd(RoundedChanges):
    def constrain_step(self, task: CurrentTask) -> None:
        pass


class RoundLastPlugin(STILPlusPlugin):
    def parts(self) -> list[Part]:
        return _recast(super().parts(), _RoundedAtTheEnd)


class RoundLast(STILPlus):
    """Rounds a task's change once training is over, and never trains through the rounding."""

    plugin_type = RoundLastPlugin


class _ChosenAtRandom(SimilarTasks):
    def choose(self, ranked: list[int]) -> list[int]:
        return random.sample(ranked, min(self.top_k, len(ranked)))


class RandomTasksPlugin(STILPlugin):
    def parts(self) -> list[Part]:
        return _recast(super().parts(), _ChosenAtRandom)


class RandomTasks(STIL):
    """Opens the subspaces of `top_k` random earlier tasks, not of the nearest."""

    plugin_type = RandomTasksPlugin

"""A variant of STIL that switches off a part which has no argument of its own."""

import random

from avalanche_ext import STIL
from avalanche_ext.methods.stil.detector import SimilarTasks
from avalanche_ext.parts import Part
from avalanche_ext.plugins import STILPlugin


class _ChosenAtRandom(SimilarTasks):
    def choose(self, ranked: list[int]) -> list[int]:
        return random.sample(ranked, min(self.top_k, len(ranked)))


class RandomTasksPlugin(STILPlugin):
    def parts(self) -> list[Part]:
        parts = super().parts()
        next(part for part in parts if isinstance(part, SimilarTasks)).__class__ = _ChosenAtRandom
        return parts


class RandomTasks(STIL):
    """Opens the subspaces of `top_k` random earlier tasks, not of the nearest."""

    plugin_type = RandomTasksPlugin

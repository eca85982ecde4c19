"""Variants that switch off a part which has no argument of its own."""

from typing import Any

from avalanche_ext import STILPlus
from avalanche_ext.plugins.base import find_plugin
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

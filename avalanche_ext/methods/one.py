"""ONE: a separate network per task. It forgets nothing and shares nothing, so other methods are measured against it."""

from dataclasses import dataclass
from typing import Unpack

from avalanche_ext.arguments import Flag
from avalanche_ext.engine.part import Part
from avalanche_ext.hosts.plugin import MethodPlugin
from avalanche_ext.hosts.strategy import CommonArguments, ContinualStrategy
from avalanche_ext.methods.plus.starts import FreshStart, WarmStart


@dataclass(kw_only=True, eq=False)
class ONEPlugin(MethodPlugin):
    warm_start: Flag = False

    def parts(self) -> list[Part]:
        return [WarmStart() if self.warm_start else FreshStart()]


class ONE(ContinualStrategy):
    """A separate network per task, each trained from the model's initial weights.

    :param warm_start: Fine-tune a copy of the previous task's network, head included.
    """

    plugin_type = ONEPlugin

    def __init__(self, *, warm_start: bool = False, **common: Unpack[CommonArguments]) -> None:
        super().__init__(method_arguments=locals(), **common)

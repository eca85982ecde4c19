from typing import Any

from avalanche_ext.plugins.starts import FreshOrWarmStart
from avalanche_ext.strategies.base import ContinualStrategy


class ONE(ContinualStrategy):
    """A separate network per task, each trained from the model's initial weights.

    :param warm_start: fine-tune a copy of the previous task's network instead, head included.
    """

    def __init__(self, *, warm_start: bool = False, **kwargs: Any) -> None:
        super().__init__(method=[FreshOrWarmStart(warm_start)], **kwargs)

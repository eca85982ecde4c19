"""Types for the methods' arguments. Each carries the rule that its values must keep."""

import math
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Annotated, Any, NamedTuple

from avalanche_ext.errors import require

MIN_KEPT_SAMPLES = 4


class Rule(NamedTuple):
    text: str
    holds: Callable[[Any], bool]
    cast: Callable[[Any], Any] = lambda value: value


def number(text: str, holds: Callable[[float], bool]) -> Rule:
    return Rule(text, lambda value: type(value) in (int, float) and holds(value))


def whole(text: str, holds: Callable[[float], bool]) -> Rule:
    return number(text, lambda value: value % 1 == 0 and holds(value))._replace(cast=int)


def or_none(rule: Rule) -> Rule:
    return Rule(f"{rule.text} or None", lambda v: v is None or rule.holds(v), lambda v: v and rule.cast(v))


FLAG = Rule("True or False", lambda value: value in (True, False, None), bool)
SHARE = number("in (0, 1]", lambda value: 0 < value <= 1)
POSITIVE = number("positive", lambda value: 0 < value < math.inf)
COUNT = whole("a positive whole number", lambda value: value > 0)

Flag = Annotated[bool, FLAG]
Count = Annotated[int, COUNT]
CountOrZero = Annotated[int, whole("a whole number, at least 0", lambda value: value >= 0)]
Amount = Annotated[float, number("at least 0", lambda value: 0 <= value < math.inf)]
Positive = Annotated[float, POSITIVE]
Share = Annotated[float, SHARE]
ShareOrZero = Annotated[float, number("in [0, 1]", lambda value: 0 <= value <= 1)]
SharePerLayer = Annotated[
    float | Sequence[float], Rule(SHARE.text, lambda v: all(map(SHARE.holds, v if isinstance(v, list) and v else [v])))
]
KeptSamples = Annotated[int, whole(f"0 or at least {MIN_KEPT_SAMPLES}", lambda v: v == 0 or v >= MIN_KEPT_SAMPLES)]
Threshold = Annotated[float | None, or_none(number("a number", lambda value: not math.isnan(value)))]


def checked(name: str, value: Any, rule: Rule) -> Any:
    """Returns `value` as plain Python, which a file can hold. Raises InputError if it breaks the rule."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        value = [item.tolist() if hasattr(item, "tolist") else item for item in value]
    require(rule.holds(value), name, value, rule.text)
    return rule.cast(value)


def check_fields(instance: Any) -> None:
    """Checks every field of a dataclass whose type carries a rule."""
    for declared in fields(instance):
        for rule in getattr(declared.type, "__metadata__", ()):
            if isinstance(rule, Rule):
                setattr(instance, declared.name, checked(declared.name, getattr(instance, declared.name), rule))

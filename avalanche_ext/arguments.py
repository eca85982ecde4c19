"""Every method's arguments, declared once. The plugins, the strategies, the command line and the manual read them.

This module imports nothing heavy, so that the command line answers a wrong argument at once.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from avalanche_ext.errors import require

MIN_KEPT_SAMPLES = 4
MAX_ROUTER_SIZE = 20_000


class Allowed(NamedTuple):
    text: str
    holds: Callable[[Any], bool]
    cast: Callable[[Any], Any] = lambda value: value


def _number(text: str, holds: Callable[[float], bool]) -> Allowed:
    return Allowed(text, lambda value: type(value) in (int, float) and holds(value))


def _whole(text: str, holds: Callable[[float], bool]) -> Allowed:
    return _number(text, lambda value: value % 1 == 0 and holds(value))._replace(cast=int)


def _or_none(rule: Allowed) -> Allowed:
    return Allowed(f"{rule.text} or None", lambda v: v is None or rule.holds(v), lambda v: v and rule.cast(v))


FLAG = Allowed("True or False", lambda value: value in (True, False, None), bool)
SHARE = _number("in (0, 1]", lambda value: 0 < value <= 1)
AMOUNT = _number("at least 0", lambda value: 0 <= value < math.inf)
POSITIVE = _number("positive", lambda value: 0 < value < math.inf)
COUNT = _whole("a positive whole number", lambda value: value > 0)
INDEX = _whole("a whole number, at least 0", lambda value: value >= 0)
SHARES = Allowed(SHARE.text, lambda v: all(map(SHARE.holds, v if isinstance(v, list) and v else [v])))


def checked(name: str, value: Any, rule: Allowed) -> Any:
    """`value` as plain Python, which a file can hold."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        value = [item.tolist() if hasattr(item, "tolist") else item for item in value]
    require(rule.holds(value), name, value, rule.text)
    return rule.cast(value)


def argument(default: Any, rule: Allowed, meaning: str) -> Any:
    return field(default=default, metadata={"rule": rule, "meaning": meaning})


def names(arguments: Any) -> tuple[str, ...]:
    return tuple(declared.name for declared in fields(arguments))


@dataclass(kw_only=True, eq=False)
class Checked:
    def __post_init__(self) -> None:
        for declared in fields(self):
            if rule := declared.metadata.get("rule"):
                setattr(self, declared.name, checked(declared.name, getattr(self, declared.name), rule))


@dataclass(kw_only=True, eq=False)
class Common(Checked):
    pretrained: bool | None = argument(
        None, _or_none(FLAG), "Whether the model's initial weights are worth keeping. By default this is detected."
    )
    allow_revisit: bool = argument(
        False, FLAG, "Read a second experience with label 0 as task 0 again, not as a stream without labels."
    )
    infer_task: bool = argument(
        False, FLAG, "Make each experience a task, whatever its label, and find each input's task when predicting."
    )
    router_size: int = argument(
        4000,
        _whole(f"a whole number from 1 to {MAX_ROUTER_SIZE}", lambda value: 1 <= value <= MAX_ROUTER_SIZE),
        "With `infer_task`, how many features the task is found by. Training keeps twice its square in bytes.",
    )


_BASIS_SAMPLES = "How many of a task's samples its input directions are measured on."


@dataclass(kw_only=True, eq=False)
class GPMArguments(Common):
    energy: float | Sequence[float] = argument(
        0.97,
        SHARES,
        "The share of a layer's input energy that is protected (ε in the paper). More forgets less, and leaves later "
        "tasks less room. A list gives one per layer, and its last value serves the rest.",
    )
    energy_step: float = argument(
        0, _number("in [0, 1)", lambda value: 0 <= value < 1), "Added to `energy` after each task, up to 1."
    )
    basis_samples: int = argument(1000, COUNT, _BASIS_SAMPLES)


_KEPT = _whole(f"0 or at least {MIN_KEPT_SAMPLES}", lambda value: value == 0 or value >= MIN_KEPT_SAMPLES)
_THRESHOLD = _or_none(_number("a number", lambda value: not math.isnan(value)))


@dataclass(kw_only=True, eq=False)
class STILArguments(GPMArguments):
    kept_samples: int = argument(
        300,
        _KEPT,
        "How many inputs of each task are kept to find similar tasks by, fewer past 16 MiB. With 0, the latest tasks "
        "count as the nearest.",
    )
    similarity_threshold: float | None = argument(
        None,
        _THRESHOLD,
        "The distance under which two tasks are similar (θ). By default 0.1, or 0.75 for the printed rule.",
    )
    top_k: int = argument(
        2,
        INDEX,
        "At each layer, a task also learns inside the subspaces of this many nearest earlier tasks, and keeps that "
        "part to itself. 0 closes every earlier task's subspace.",
    )
    similarity_rule: Literal["calibrated", "printed"] = argument(
        "calibrated",
        Allowed("'calibrated' or 'printed'", lambda value: value in ("calibrated", "printed")),
        "How distances become a verdict: by our rule, or by `'printed'`, line 14 of the paper's Algorithm 1.",
    )
    layer_wise: bool = argument(True, FLAG, "Choose tasks at each layer. `False` chooses once, at the head's input.")
    similarity_loss: float = argument(
        1.0, AMOUNT, "The weight of the loss that turns a task's weights towards the chosen tasks' subspaces (Eq. 9)."
    )
    transfer_head: bool = argument(True, FLAG, "Start a new task's head from a similar task's.")
    open_similar: bool = argument(
        False, FLAG, "Let the shared weights move in similar tasks' subspaces, which changes those tasks."
    )
    patience: int | None = argument(None, _or_none(COUNT), "Stop after this many epochs without a lower held-out loss.")
    refresh_statistics: bool | None = argument(
        None,
        _or_none(FLAG),
        "After each task, measure earlier tasks' batch-norm statistics again on their kept inputs. By default on, "
        "unless `top_k` or `kept_samples` is 0.",
    )


_DENSITY = "The share of each layer's weights that a task uses (c in the paper)."
_SHARED = "The share of the weights in use that a new task may move (k in the paper)."
_ANY_SHARE = _number("in [0, 1]", lambda value: 0 <= value <= 1)


@dataclass(kw_only=True, eq=False)
class WSNArguments(Common):
    density: float = argument(0.5, SHARE, _DENSITY)
    score_lr: float = argument(0.01, AMOUNT, "The learning rate of the scores that choose a task's weights.")


@dataclass(kw_only=True, eq=False)
class Sharpness(Checked):
    rho: float = argument(
        0.05, AMOUNT, "How far uphill the gradient is taken, to find flat minima (ρ of Eq. 8). 0 saves a pass per step."
    )
    mixup_weight: float = argument(0.1, AMOUNT, "The weight of the loss on mixed pairs of samples (Eq. 9). 0 is off.")
    mixup_alpha: float = argument(20.0, POSITIVE, "Pairs are mixed in a proportion drawn from Beta(alpha, alpha).")
    ascent_every: int = argument(
        1, COUNT, "Our shortcut, not the paper's: go uphill and mix samples only at one step in this many."
    )


@dataclass(kw_only=True, eq=False)
class OSNArguments(Sharpness, WSNArguments):
    shared_fraction: float = argument(0.1, _ANY_SHARE, _SHARED)
    energy: float | None = argument(
        0.99,
        _or_none(SHARE),
        "The share of earlier tasks' input energy that shared weights must not disturb (ε of Eq. 12). `None` lets "
        "them move freely.",
    )
    basis_samples: int = argument(1000, COUNT, _BASIS_SAMPLES)
    kept_directions: int = argument(
        16,
        INDEX,
        "Our addition: at each layer, a finished task keeps its outputs along this many of its strongest input "
        "directions, where later tasks then cannot change it. 0 is the paper as printed.",
    )


@dataclass(kw_only=True, eq=False)
class OwnChanges(Common):
    task_bytes: int | None = argument(
        None,
        _or_none(POSITIVE._replace(cast=math.floor)),
        "The most that a task adds to `inference_bytes`. By default 4 bits per weight, plus its masks, biases and "
        "norm layers. A pretrained model's own weights come on top, once.",
    )
    forward_transfer: bool = argument(True, FLAG, "Start from the earlier task that helps most.")


@dataclass(kw_only=True, eq=False)
class STILPlusArguments(OwnChanges):
    backward_transfer: bool = argument(
        False,
        FLAG,
        "Let earlier tasks adopt a related later task's weights where they gain by it. This changes their logits, and "
        "keeps labelled samples.",
    )
    kept_samples: int = argument(
        300, _KEPT, "With backward transfer, how many samples of each task are kept to rehearse, fewer past 16 MiB."
    )
    blend: bool = argument(
        True,
        FLAG,
        "Keep what related tasks knew while a task trains: by imitating its parent or, with backward transfer, by "
        "rehearsing their samples.",
    )
    similarity_threshold: float | None = argument(
        None, _THRESHOLD, "Has no effect, since STILPlus finds related tasks by their predictions."
    )


@dataclass(kw_only=True, eq=False)
class OSNPlusArguments(OwnChanges, Sharpness, WSNArguments):
    density: float = argument(0.8, SHARE, _DENSITY)
    shared_fraction: float = argument(1.0, _ANY_SHARE, _SHARED)


@dataclass(kw_only=True, eq=False)
class ONEArguments(Common):
    warm_start: bool = argument(False, FLAG, "Fine-tune a copy of the previous task's network, head included.")

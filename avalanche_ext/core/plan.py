"""Give every parameter and buffer one role, and refuse a model that cannot be protected."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from enum import StrEnum
from typing import Any, TypedDict

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from avalanche_ext.core.capture import Forward, watching, watching_rows
from avalanche_ext.core.layers import rule_for
from avalanche_ext.core.seeding import generator, private_randomness
from avalanche_ext.core.slots import Slots, Structure, Values, owner
from avalanche_ext.errors import UnsafeModelError

_NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
# Independent weights stay under about 1.1 times the Marchenko-Pastur edge; trained ones pass it.
TRAINED_SPECTRUM = 1.25


class Role(StrEnum):
    LAYER = "layer"  # a matrix whose inputs a rule describes
    MATRIX = "matrix"  # any other weight of two or more axes
    HEAD = "head"
    NORM = "norm"
    OTHER = "other"  # biases, bare vectors, and whatever the first task does not use
    FROZEN = "frozen"
    BUFFER = "buffer"
    CLASSES = "classes"  # a head's record of the classes it has seen


class Policy(StrEnum):
    PER_TASK = "per task"
    FIRST_TASK = "frozen after the first task"
    PROJECTED = "projected"
    MASKED = "masked"
    ROUNDED = "rounded change per task"
    MASKED_ROUNDED = "masked, rounded change per task"


class Plan(TypedDict):
    roles: dict[str, str]
    order: list[str]  # modules, as first called
    pretrained: bool


def make_plan(slots: Slots, forward: Forward, x: Tensor, heads: Collection[str], trained: Collection[str]) -> Plan:
    """Watch one forward pass. `heads` are the tensors of known classifiers; with none, the last layer is the head."""
    order: dict[str, None] = {}
    ruled: set[str] = set()
    uses = _Uses(slots)

    def check_rows(name: str, rows: Tensor) -> None:
        weight = slots[name]
        if weight.dim() < 2 or rows.shape[-1] != weight[0].numel() or len(weight) % len(rows):
            raise UnsafeModelError(
                f"The rule for {name} gave rows of shape {tuple(rows.shape)} for a weight of shape "
                f"{tuple(weight.shape)}. Return rows as wide as one output's weights."
            )
        ruled.add(name)

    with slots.showing({}), ExitStack() as hooks:
        # In this order, so that a rule's own look at a weight happens inside its layer.
        hooks.enter_context(watching(slots.modules, lambda name, module, *_: uses.enter(order, name, module)))
        hooks.enter_context(watching_rows(slots, slots.parameters, check_rows))
        for module in slots.modules.values():
            hooks.enter_context(module.register_forward_hook(uses.leave))
        with uses:
            forward(x)

    if not heads:
        last = next((owner(name) for name in reversed(uses.used) if slots[name].dim() > 1), None)
        heads = [name for name in slots.parameters if owner(name) == last and name not in uses.unexplained]

    def role(name: str) -> Role:
        if name in slots.buffers:
            return Role.CLASSES if name in heads else Role.BUFFER
        if name not in trained:
            return Role.FROZEN
        if name in heads:
            return Role.HEAD
        if isinstance(slots.modules[owner(name)], _NORMS):
            return Role.NORM
        if slots[name].dim() < 2 or name not in uses.used or not slots[name].is_floating_point():
            return Role.OTHER
        return Role.LAYER if name in ruled and name not in uses.unexplained else Role.MATRIX

    roles = {name: role(name).value for name in slots}
    matrices = [slots[name] for name in slots.parameters if roles[name] != Role.HEAD and slots[name].dim() > 1]
    return Plan(roles=roles, order=list(order), pretrained=any(map(_looks_trained, matrices)))


class _Uses(TorchFunctionMode):
    """Finds the parameters that are computed with, and those also used where no rule sees it."""

    def __init__(self, slots: Slots) -> None:
        super().__init__()
        self._names = {id(parameter): name for name, parameter in slots.parameters.items()}
        self._running: list[nn.Module] = []
        self.used: dict[str, None] = {}
        self.unexplained: set[str] = set()

    def enter(self, order: dict[str, None], name: str, module: nn.Module) -> None:
        order.setdefault(name)
        self._running.append(module)

    def leave(self, *_: Any) -> None:
        self._running.pop()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(True for _ in _tensors(result)):  # Reading a shape or a dtype is no use.
            for tensor in _tensors([args, list((kwargs or {}).values())]):
                if name := self._names.get(id(tensor)):
                    self.used[name] = None
                    if not self._explains(tensor):
                        self.unexplained.add(name)
        return result

    def _explains(self, parameter: Tensor) -> bool:
        return any(rule_for(m) and any(p is parameter for p in m.parameters(recurse=False)) for m in self._running)


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _looks_trained(weight: Tensor) -> bool:
    matrix = weight.detach().flatten(1)[:2048, :2048].cpu()
    if min(matrix.shape) < 8 or not matrix.is_floating_point():
        return False
    matrix = matrix.float() - matrix.float().mean()
    direction = torch.randn(matrix.shape[1], generator=generator("power iteration"))
    for _ in range(8):
        direction = nn.functional.normalize(matrix.T @ (matrix @ direction), dim=0)
    edge = matrix.std() * sum(map(math.sqrt, matrix.shape))
    return bool((matrix @ direction).norm() > TRAINED_SPECTRUM * edge)


def check_model(slots: Slots, forward: Forward, x: Tensor) -> None:
    """Raise one error that lists every module that cannot be protected."""
    problems = list(_unsupported_tensors(slots))
    if not any(map(nn.parameter.is_lazy, slots.values())):
        witness = HiddenStateWitness(slots, forward, x, slots.snapshot())
        try:
            with torch.no_grad(), private_randomness(x.device):
                forward(x)
            problems += witness.problems()
        finally:
            witness.undo()
    if problems:
        raise UnsafeModelError("This model cannot be protected:\n" + "\n".join(f"- {p}" for p in problems))


def _unsupported_tensors(slots: Slots) -> Iterator[str]:
    first_at: dict[int, str] = {}
    for name, tensor in slots.items():
        if nn.parameter.is_lazy(tensor):
            yield f"{name} is lazy and has no shape yet. Run one batch through the model first."
        elif tensor.layout != torch.strided or tensor.is_quantized:
            yield f"{name} is sparse or quantized. Store it as a dense tensor."
        elif name in slots.parameters and tensor.numel():
            other = first_at.setdefault(tensor.data_ptr(), name)
            if other != name:
                yield f"{name} shares memory with {other}. Tie them by assigning the same Parameter to both."


class HiddenStateWitness:
    """Notices when the same parameters and buffers stop giving the same output."""

    def __init__(self, slots: Slots, forward: Forward, x: Tensor, values: Values) -> None:
        self._slots, self._forward, self._x, self._values = slots, forward, x, values
        self._structure = Structure(slots.model)
        self._before = self._output()

    def problems(self) -> list[str]:
        if torch.allclose(self._before, self._output(), rtol=1e-5, atol=1e-6, equal_nan=True):
            return []
        changed = self._structure.changed_attributes()
        fix = "outside its parameters and buffers, and the output depends on it. Keep it with register_buffer."
        named = [
            f"{name or 'the model'} changes {', '.join(changed[module])} {fix}"
            for name, module in self._slots.modules.items()
            if module in changed
        ]
        return named or [f"the model changes state {fix}"]

    def undo(self) -> None:
        self._structure.restore()
        self._slots.assign(self._values)

    def _output(self) -> Tensor:
        with self._slots.showing(self._values), private_randomness(self._x.device, "witness"):
            return self._forward(self._x).clone()

"""Give every parameter and buffer one role, from one forward pass."""

import math
from collections.abc import Callable, Collection
from contextlib import ExitStack
from enum import StrEnum
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from avalanche_ext.core.seeding import generator
from avalanche_ext.core.tree import Values
from avalanche_ext.errors import UnsafeModelError
from avalanche_ext.inspection.capture import watching, watching_rows
from avalanche_ext.inspection.layers import is_transposed, rule_for
from avalanche_ext.inspection.nests import tensors_in
from avalanche_ext.inspection.tensors import NamedTensors, is_quantized, owner

_NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
# Independent weights stay under about 1.1 times the Marchenko-Pastur edge; trained ones pass it.
TRAINED_SPECTRUM = 1.25


class Role(StrEnum):
    """What a tensor is to the model. A method treats all tensors of a role alike."""

    LAYER = "layer"  # a matrix whose inputs a rule describes
    MATRIX = "matrix"  # any other weight of two or more axes
    HEAD = "head"
    NORM = "norm"
    OTHER = "other"  # biases, bare vectors, and whatever the first task does not use
    FROZEN = "frozen"
    BUFFER = "buffer"
    CLASSES = "classes"  # a head's record of the classes it has seen


class Plan(TypedDict):
    """The model as the first task found it."""

    roles: dict[str, str]
    order: list[str]  # modules, as first called
    pretrained: bool
    initial: Values
    classes: NotRequired[list[str]]  # the names in its config
    missing: NotRequired[str]  # the side file with the kept samples, if it could not be loaded


def make_plan(model: NamedTensors, run: Callable[[], Any], heads: Collection[str], trained: Collection[str]) -> Plan:
    """Watch `run` call the model. `heads` are known classifiers' tensors; with none, the last layer is the head."""
    order: dict[str, None] = {}
    ruled: set[str] = set()
    uses = Uses(model)

    def check_rows(name: str, rows: Tensor) -> None:
        weight = model[name].T if is_transposed(model.modules[owner(name)]) else model[name]
        if weight.dim() < 2 or rows.shape[-1] != weight[0].numel() or len(weight) % len(rows):
            raise UnsafeModelError(
                f"The rule for {name} gave rows of shape {tuple(rows.shape)} for a weight of shape "
                f"{tuple(weight.shape)}. Return rows as wide as one output's weights."
            )
        ruled.add(name)

    with ExitStack() as hooks:
        # In this order, so that a rule's own look at a weight happens inside its layer.
        hooks.enter_context(watching(model.modules, lambda name, module, *_: uses.enter(order, name, module)))
        hooks.enter_context(watching_rows(model, model.parameters, check_rows))
        for module in model.modules.values():
            hooks.enter_context(module.register_forward_hook(uses.leave))
        with uses:
            run()

    heads = heads or _last_layer(model, uses, ruled)

    def role(name: str) -> Role:
        if name in model.buffers:
            return Role.CLASSES if name in heads else Role.BUFFER
        if name not in trained:
            return Role.FROZEN
        if name in heads:
            return Role.HEAD
        if isinstance(model.modules[owner(name)], _NORMS):
            return Role.NORM
        if not _is_matrix(model[name]) or name not in uses.used or not model[name].is_floating_point():
            return Role.OTHER
        return Role.LAYER if name in ruled and name not in uses.unexplained else Role.MATRIX

    roles = {name: role(name).value for name in model}
    return Plan(roles=roles, order=list(order), pretrained=_is_pretrained(model, roles, ruled), initial={})


def _is_pretrained(model: NamedTensors, roles: dict[str, str], ruled: set[str]) -> bool:
    """A frozen table, such as one of sinusoidal positions, is no evidence: a random model has those too."""

    def is_evidence(name: str) -> bool:
        is_layer = name in ruled or isinstance(model.modules[owner(name)], nn.RNNBase)
        return model[name].dim() > 1 and roles[name] != Role.HEAD and (roles[name] != Role.FROZEN or is_layer)

    has_quantized = any(map(is_quantized, model.model.parameters()))
    return has_quantized or any(_looks_trained(model[name]) for name in model.parameters if is_evidence(name))


def _last_layer(model: NamedTensors, uses: "Uses", ruled: set[str]) -> list[str]:
    """The parameters of the layer that is called last. None if its weight is tied to an earlier layer's."""
    first_uses, last_uses = (
        [n for n in order if n in ruled or _is_matrix(model[n])] for order in (uses.used, uses.latest)
    )
    if not first_uses or (weight := first_uses[-1]) != last_uses[-1]:
        return []
    layer = owner(weight.partition("parametrizations.")[0])
    if any(name != "parametrizations" for name, _ in model.modules[layer].named_children()):
        return [weight]  # a bare matrix among other layers
    own = set(map(id, model.modules[layer].parameters()))
    return [name for name, parameter in model.parameters.items() if id(parameter) in own]


def _is_matrix(tensor: Tensor) -> bool:
    """A gain of shape (n, 1) or a temperature of shape (1, 1) is none: masking it would switch outputs off."""
    return sum(size > 1 for size in tensor.shape) > 1


class Uses(TorchFunctionMode):
    """Finds the parameters that are computed with, and those also used where no rule sees it."""

    def __init__(self, model: NamedTensors) -> None:
        super().__init__()
        self._names = {id(parameter): name for name, parameter in model.parameters.items()}
        self._running: list[nn.Module] = []
        self.used: dict[str, None] = {}  # in the order of their first uses
        self.latest: dict[str, None] = {}  # and of their last
        self.unexplained: set[str] = set()

    def enter(self, order: dict[str, None], name: str, module: nn.Module) -> None:
        order.setdefault(name)
        self._running.append(module)

    def leave(self, *_: Any) -> None:
        self._running.pop()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(True for _ in tensors_in(result)):  # Reading a shape or a dtype is no use.
            for tensor in tensors_in([args, kwargs]):
                if name := self._names.get(id(tensor)):
                    self.used[name] = self.latest[name] = self.latest.pop(name, None)
                    if not self._explains(tensor):
                        self.unexplained.add(name)
        return result

    def _explains(self, parameter: Tensor) -> bool:
        return any(rule_for(m) and any(p is parameter for p in m.parameters(recurse=False)) for m in self._running)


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

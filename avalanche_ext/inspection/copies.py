"""Private copies of a module tree, which hold other values and share no state with the model in training."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_ext.inspection.tensors import NamedTensors, is_quantized

_SCALARS = frozenset({bool, int, float, str, type(None)})


class TrainingOnly:
    """An object that lends a method to a layer of the live model. Copies of the model do not take that method over."""


def with_values(model: NamedTensors, values: Mapping[str, Tensor]) -> NamedTensors:
    """A copy of the model, in its mode. It shares the memory of `values`, and of the model's other parameters.

    Only the tensors that merely running a model can rewrite are cloned.
    """
    private, replaced = set(rewritten_tensors(model)), {}
    for name, tensor in model.items():
        value = _laid_out_like(tensor, values.get(name, tensor).detach())
        replaced[id(tensor)] = _as_kind_of(tensor, value.clone() if name in private else value)
    return NamedTensors(_copy_tree(model.model, replaced), model.rename)


def without_values(model: NamedTensors) -> NamedTensors:
    """A copy whose tensors have a shape, a type and a layout, but no memory."""
    replaced = {id(tensor): _as_kind_of(tensor, _meta(tensor)) for tensor in model.values()}
    return NamedTensors(_copy_tree(model.model, replaced), model.rename)


def rewritten_tensors(model: NamedTensors) -> list[str]:
    """Buffers, embeddings with `max_norm`, and the weights of layers that merge something into them in `train()`."""
    rewriting = (
        module
        for module in model.modules.values()
        if vars(module).get("max_norm") is not None or type(module).train is not nn.Module.train
    )
    ids = {id(parameter) for module in rewriting for parameter in module._parameters.values()}
    return [*(name for name, parameter in model.parameters.items() if id(parameter) in ids), *model.buffers]


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _as_kind_of(tensor: Tensor, value: Tensor) -> Tensor:
    return nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value


def _laid_out_like(tensor: Tensor, value: Tensor) -> Tensor:
    # Kernels are chosen by memory layout, and another kernel would round differently.
    if value.shape == tensor.shape and value.stride() != tensor.stride():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=value.device).copy_(value)
    return value.to(tensor.dtype)


def _copy_tree(model: nn.Module, copies: dict[int, Any]) -> nn.Module:
    """`deepcopy` would leave closures pointing at the original, copy the owner of every hook, and be far slower."""
    modules = list(model.modules())
    copies.update({id(module): object.__new__(type(module)) for module in modules})
    hooks = []
    for module in modules:
        attributes = vars(copies[id(module)])
        for key, value in vars(module).items():
            if key.endswith("_hooks") and value and type(value) is OrderedDict:
                hooks.append((attributes, key, value))
            elif not key.startswith(("_compiled_call_impl", "_wandb_")) and not isinstance(
                getattr(value, "__self__", None), TrainingOnly
            ):
                attributes[key] = value if type(value) in _SCALARS else _copy(value, copies)
        if "_orig_mod" in module._modules:  # Compiled code is bound to the original.
            attributes["forward"] = attributes["_modules"]["_orig_mod"].__call__
    for attributes, key, value in hooks:
        # The hooks of `wandb.watch` log to a run, which ends long before a task's copy does.
        kept = {at: hook for at, hook in value.items() if not getattr(hook, "__module__", "").startswith("wandb.")}
        attributes[key] = OrderedDict({at: _rebound(hook, copies) for at, hook in kept.items()})
    return copies[id(model)]


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    kind = type(value)
    if kind in _SCALARS or id(value) in copies:
        return copies.get(id(value), value)
    if kind in (dict, OrderedDict):
        copied = copies[id(value)] = kind()
        for key, item in value.items():
            copied[key] = _copy(item, copies)
        return copied
    if kind in (list, tuple, set):
        return copies.setdefault(id(value), kind([_copy(item, copies) for item in value]))
    if isinstance(value, Tensor):
        return copies.setdefault(id(value), value if is_quantized(value) else value.detach().clone())
    if kind in (FunctionType, MethodType, partial):
        return _rebound(value, copies)
    try:
        return copy.deepcopy(value, copies)
    except Exception:  # A lock or an open file is shared.
        copies[id(value)] = value
        return value


def _rebound(function: Any, copies: dict[int, Any], depth: int = 3) -> Any:
    """`function`, referring to the copies of whatever it holds of the model. All else that it holds is shared."""

    def moved(value: Any) -> Any:
        return _rebound(value, copies, depth - 1)

    if id(function) in copies or not depth:
        return copies.get(id(function), function)
    if type(function) is MethodType:
        return MethodType(function.__func__, moved(function.__self__))
    if type(function) is partial:
        keywords = {key: moved(value) for key, value in function.keywords.items()}
        return partial(moved(function.func), *map(moved, function.args), **keywords)
    if type(function) is not FunctionType:
        return function
    cells = tuple(
        cell if (new := moved(cell.cell_contents)) is cell.cell_contents else CellType(new)
        for cell in function.__closure__ or ()
    )
    defaults = tuple(map(moved, function.__defaults__ or ()))
    held = zip((*cells, *defaults), (*(function.__closure__ or ()), *(function.__defaults__ or ())), strict=True)
    if all(new is old for new, old in held):
        return function
    rebound = FunctionType(function.__code__, function.__globals__, function.__name__, defaults, cells)
    rebound.__kwdefaults__, rebound.__dict__ = function.__kwdefaults__, function.__dict__
    return rebound

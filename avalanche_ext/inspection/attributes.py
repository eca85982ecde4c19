"""A model's plain attributes, such as the name of its active adapter. They may differ between tasks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_ext.inspection.nests import tensors_in
from avalanche_ext.inspection.structure import TORCHS_OWN, copied_attributes
from avalanche_ext.inspection.tensors import NamedTensors

Attributes = dict[str, dict[str, Any]]  # by module name
Logits = Callable[[nn.Module], Tensor]  # runs a copy of the model on the same inputs and random numbers each time


def plain_attributes(model: NamedTensors) -> Attributes:
    """Copies of those that a file can hold: numbers, text, tensors, and lists and dicts of scalars."""
    found = {name: {k: v for k, v in _own(module).items() if _is_plain(v)} for name, module in model.modules.items()}
    return {name: copied_attributes(attributes) for name, attributes in found.items() if attributes}


def set_attributes(model: NamedTensors, attributes: Attributes) -> None:
    for name in attributes.keys() & model.modules.keys():
        vars(model.modules[name]).update(copied_attributes(attributes[name]))


def changed_attributes(before: Attributes, after: Attributes) -> Attributes:
    """Those of `after` that are new or have another value."""

    def changed(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in new.items() if key not in old or _differ(old[key], value)}

    return {name: found for name in after if (found := changed(before.get(name, {}), after[name]))}


def without_unread_tensors(changed: Attributes, copy: Callable[[], NamedTensors], logits: Logits) -> Attributes:
    """A tensor that the output does not depend on is a leftover of some batch, and belongs in no file."""

    def is_read(name: str, key: str) -> bool:
        blanked = copy()
        vars(blanked.modules[name])[key] = torch.full_like(changed[name][key], 3)
        return not torch.equal(logits(copy().model.eval()), logits(blanked.model.eval()))

    kept = {
        name: {key: value for key, value in attributes.items() if not isinstance(value, Tensor) or is_read(name, key)}
        for name, attributes in changed.items()
    }
    return {name: attributes for name, attributes in kept.items() if attributes}


def is_watched(copy: NamedTensors, run: Callable[[], object]) -> bool:
    """Whether a forward pass leaves anything for other code to read: through a hook, or in an attribute."""

    def held() -> dict[int, Tensor]:
        return {id(tensor): tensor for tensor in tensors_in(list(map(_own, copy.modules.values())))}

    before = held()
    run()
    return held().keys() != before.keys() or any(
        m._forward_hooks or m._forward_pre_hooks for m in copy.modules.values()
    )


def _own(module: nn.Module) -> dict[str, Any]:
    return {key: value for key, value in vars(module).items() if key not in TORCHS_OWN}


def _is_plain(value: object) -> bool:
    if type(value) is dict:
        return all(type(key) in (int, str) for key in value) and _is_plain(list(value.values()))
    is_tensor = type(value) is Tensor and value.layout == torch.strided
    items = value if type(value) is list else [value]
    return is_tensor or all(type(item) in (bool, int, float, str, type(None)) for item in items)


def _differ(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return not torch.equal(a.to(b.device), b)
    return isinstance(a, Tensor) or isinstance(b, Tensor) or a != b

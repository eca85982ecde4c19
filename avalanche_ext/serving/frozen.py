"""Leave frozen weights out of a file, and take them from the model that it is opened with."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from avalanche_ext.core.tree import Values, map_leaves
from avalanche_ext.errors import StateFileError
from avalanche_ext.inspection.tensors import copy_of

_MARK = "\0frozen "


def without_frozen(tree: dict[str, Any], frozen: Values) -> dict[str, Any]:
    names = {id(value): _MARK + name for name, value in frozen.items()}
    checksums = {name: _checksum(name, value) for name, value in frozen.items()}
    return map_leaves(tree, lambda leaf: names.get(id(leaf), leaf)) | {"frozen": checksums}


def with_frozen(tree: dict[str, Any], model: Mapping[str, Tensor], device: torch.device) -> dict[str, Any]:
    named = tree.get("frozen", {})
    if missing := [name for name in named if name not in model]:
        raise StateFileError(f"this model has no {missing[0]}. Build it as it was when saved, with the same adapters")
    if other := [name for name in named if _checksum(name, model[name]) != named[name]]:
        more = f" and {len(other) - 3} more" if len(other) > 3 else ""
        raise StateFileError(
            f"it was saved without its frozen weights, and this model has others for {', '.join(other[:3])}{more}. "
            "Load the same pretrained weights, in the same type"
        )
    values = {_MARK + name: copy_of(model[name]).to(device) for name in named}
    return map_leaves(tree, lambda leaf: values.get(leaf, leaf) if isinstance(leaf, str) else leaf) if named else tree


def _checksum(name: str, value: Tensor) -> str:
    digest = hashlib.sha256(repr((list(value.shape), value.dtype)).encode())
    if ".original_module." not in name:  # PEFT never calls the untrained head that it replaces.
        digest.update(value.detach().to("cpu", copy=True).reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]

"""One rule per layer type: which vectors does each weight multiply?"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Rule = Callable[..., Mapping[str, Tensor]]

_RULES: dict[type[nn.Module], Rule] = {}


def register_layer(layer_type: type[nn.Module], rule: Rule) -> None:
    """Let STIL, GPM and OSN project the weights of `layer_type`, where they would otherwise keep them apart.

    `rule(layer, *args, **kwargs)` gets the arguments of a forward call and returns `{parameter name: rows}`.
    The parameter is read as a matrix (out, width), and `rows` (n, width) are the vectors that it multiplies.
    A grouped layer returns (groups, n, width).
    """
    _RULES[layer_type] = rule


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2's dense layer, whose weight is (width, out)."""
    return (type(layer).__module__, type(layer).__name__) == ("transformers.pytorch_utils", "Conv1D")


def rule_for(layer: nn.Module) -> Rule | None:
    if is_transposed(layer):
        return lambda layer, x: _linear(layer, x)
    for base in type(layer).__mro__:
        if base in _RULES:
            # A subclass with its own forward may use the weight in any way.
            return _RULES[base] if type(layer).forward is getattr(base, "forward", None) else None
    return None


def _linear(layer: nn.Linear, input: Tensor) -> dict[str, Tensor]:
    return {"weight": input.reshape(-1, input.shape[-1])}


def _convolution(layer: nn.Conv1d | nn.Conv2d | nn.Conv3d, input: Tensor) -> dict[str, Tensor]:
    axes = len(layer.kernel_size)
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    patches = F.pad(input.reshape(-1, *input.shape[-axes - 1 :]), layer._reversed_padding_repeated_twice, mode)
    for axis, (size, stride, dilation) in enumerate(zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)):
        patches = patches.unfold(2 + axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    # (batch, channels, *positions, *kernel) -> (groups, batch, *positions, channels of a group, *kernel)
    patches = patches.unflatten(1, (layer.groups, -1)).movedim(2, 2 + axes).movedim(1, 0)
    return {"weight": patches.reshape(layer.groups, -1, layer.weight[0].numel())}


def _attention(layer: nn.MultiheadAttention, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Any:
    rows = [part.reshape(-1, part.shape[-1]) for part in (query, key, value)]
    if layer.in_proj_weight is None:
        return dict(zip(("q_proj_weight", "k_proj_weight", "v_proj_weight"), rows, strict=True))
    return {"in_proj_weight": rows[0] if query is key is value else torch.cat(rows)}


register_layer(nn.Linear, _linear)
register_layer(nn.Conv1d, _convolution)
register_layer(nn.Conv2d, _convolution)
register_layer(nn.Conv3d, _convolution)
register_layer(nn.MultiheadAttention, _attention)

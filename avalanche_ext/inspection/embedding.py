"""One vector per sample, read from inside a network."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from avalanche_ext.inspection.nests import Nest, row_count, tensors_in
from avalanche_ext.inspection.tensors import NamedTensors


def embeddings(model: NamedTensors, layers: Sequence[str], x: Nest, run: Callable[[], Any]) -> list[Tensor]:
    """What each layer receives, or what a layer norm gives, averaged over positions."""
    seen: dict[str, Tensor] = {}

    def see(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        seen[name] = next(tensors_in(output if isinstance(module, nn.LayerNorm) else [args, kwargs]))

    with ExitStack() as hooks:
        for name in layers:
            hooks.enter_context(model.modules[name].register_forward_hook(partial(see, name), with_kwargs=True))
        run()
    mask = x.get("attention_mask") if isinstance(x, Mapping) else None
    return [_averaged(model.modules[name], seen[name].float(), row_count(x), mask) for name in layers]


def _averaged(layer: nn.Module, value: Tensor, rows: int, mask: Tensor | None) -> Tensor:
    if hasattr(layer, "kernel_size"):
        value = value.movedim(1, -1)
    if len(value) != rows and value.dim() == 3 and value.shape[1] == rows:
        value = value.transpose(0, 1)
    value = value.reshape(rows, -1, value.shape[-1])
    if mask is None or mask.shape != value.shape[:2]:
        return value.mean(1)
    # Padding depends on the batch's other rows.
    return value.where(mask[..., None] != 0, 0).sum(1) / mask.count_nonzero(1).clamp(min=1)[:, None]

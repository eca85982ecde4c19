"""A model's parameters and buffers by name."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from avalanche_ext.core.batched import clone_all, copy_all, equal_names
from avalanche_ext.core.tree import Values


class NamedTensors(Mapping[str, Tensor]):
    """Every parameter and buffer, persistent or not. A tied parameter appears once, under its first name.

    Buffers are looked up at each use, because a forward pass may replace them.
    """

    def __init__(self, model: nn.Module, rename: Callable[[str], str] = str) -> None:
        self.model, self.rename = model, rename
        self.modules: dict[str, nn.Module] = {}
        self.parameters: dict[str, nn.Parameter] = {}
        self.buffers: dict[str, tuple[nn.Module, str]] = {}
        seen: set[int] = set()
        for path, module in model.named_modules():
            self.modules[rename(path)], prefix = module, f"{path}." if path else ""
            for attribute, parameter in module._parameters.items():
                if parameter is not None and id(parameter) not in seen and not is_quantized(parameter):
                    seen.add(id(parameter))
                    self.parameters[rename(prefix + attribute)] = parameter
            for attribute, buffer in module._buffers.items():
                if buffer is not None:
                    self.buffers[rename(prefix + attribute)] = module, attribute

    def __getitem__(self, name: str) -> Tensor:
        if name in self.parameters:
            return self.parameters[name]
        module, attribute = self.buffers[name]
        return getattr(module, attribute)

    def __iter__(self) -> Iterator[str]:
        yield from self.parameters
        yield from self.buffers

    def __len__(self) -> int:
        return len(self.parameters) + len(self.buffers)

    def snapshot(self) -> Values:
        return {name: copy_of(tensor) for name, tensor in self.items()}

    def snapshot_buffers(self) -> Values:
        return dict(zip(self.buffers, clone_all([self[name] for name in self.buffers]), strict=True))

    @torch.no_grad()
    def assign(self, values: Mapping[str, Tensor]) -> None:
        """Copy `values` in. A parameter of another size, such as a grown head, takes the part that overlaps."""
        targets = {name: self[name] for name in values if name in self.parameters or name in self.buffers}
        # Writing to a frozen weight would end the sharing of its memory.
        unchanged = equal_names({name: target for name, target in targets.items() if _is_frozen(target)}, values)
        fitting = []
        for name, target in targets.items():
            if target.shape == (value := values[name]).shape:
                fitting += [] if name in unchanged else [name]
            elif name in self.buffers:
                target.data = value.to(target.device, copy=True)
            else:
                overlap = tuple(slice(min(sizes)) for sizes in zip(target.shape, value.shape, strict=True))
                target[overlap] = value[overlap]
        copy_all([targets[name] for name in fitting], [values[name] for name in fitting])


def is_quantized(tensor: Tensor) -> bool:
    """A frozen weight in a library's own format. All tasks use the model's own, and no file holds it."""
    is_packed = type(tensor) is not nn.Parameter and (not tensor.is_floating_point() or type(tensor.data) is not Tensor)
    return _is_frozen(tensor) and (is_packed or tensor.is_quantized)


def copy_of(tensor: Tensor) -> Tensor:
    """A frozen parameter shares its memory with the copy until either is written to."""
    if not _is_frozen(tensor) or not hasattr(tensor, "_lazy_clone"):
        return tensor.detach().clone()
    try:
        return tensor.detach()._lazy_clone()
    except RuntimeError:  # Memory that torch does not own, as that of a mapped file, cannot be shared.
        tensor.data = tensor.detach().clone()
        return tensor.detach()._lazy_clone()


def lazy_copy(value: Tensor) -> Tensor:
    """Shares its memory with `value` until either is written to, where torch can do that."""
    try:
        return value._lazy_clone()
    except (RuntimeError, AttributeError):
        return value.clone()


def _is_frozen(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad


def owner(tensor_name: str) -> str:
    """The name of the module that holds a tensor."""
    return tensor_name.rpartition(".")[0]


@contextmanager
def fixed_statistics(model: nn.Module) -> Iterator[bool]:
    """Make norm layers use their running statistics and leave them alone. Yields whether there were any."""
    layers = [m for m in model.modules() if m.training and getattr(m, "running_mean", None) is not None]
    try:
        for layer in layers:
            layer.training = False
        yield bool(layers)
    finally:
        for layer in layers:
            layer.training = True

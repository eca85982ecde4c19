"""A model's parameters and buffers by name, and ways to exchange their values."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

Values = dict[str, Tensor]


class Slots(Mapping[str, Tensor]):
    """Every parameter and buffer, persistent or not. A tied parameter appears once, under its first name.

    Buffers are looked up at each use, because a forward pass may replace them.
    """

    def __init__(self, model: nn.Module, rename: Callable[[str], str] = str) -> None:
        self.model = model
        self.modules = {rename(name): module for name, module in model.named_modules()}
        self.parameters = {rename(name): parameter for name, parameter in model.named_parameters()}
        self.buffers = {
            rename(f"{prefix}.{attribute}" if prefix else attribute): (module, attribute)
            for prefix, module in model.named_modules()
            for attribute, buffer in module._buffers.items()
            if buffer is not None
        }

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
        return {name: tensor.detach().clone() for name, tensor in self.items()}

    def snapshot_buffers(self) -> Values:
        return {name: self[name].detach().clone() for name in self.buffers}

    @torch.no_grad()
    def assign(self, values: Mapping[str, Tensor]) -> None:
        """Copy `values` in. A parameter of another size, such as a grown head, takes the part that overlaps."""
        for name, value in values.items():
            if name not in self:
                continue
            target = self[name]
            if target.shape == value.shape:
                target.copy_(value)
            elif name in self.buffers:
                target.data = value.to(target.device, copy=True)
            else:
                overlap = tuple(slice(min(sizes)) for sizes in zip(target.shape, value.shape, strict=True))
                target[overlap] = value[overlap]

    @contextmanager
    def showing(self, values: Mapping[str, Tensor]) -> Iterator[None]:
        """Run the model in evaluation mode on `values`, and leave no trace on either.

        Parameters only change which storage they point to, so this costs nothing per weight and, unlike
        `functional_call`, also reaches code that holds on to a parameter.
        """
        modes = [(module, module.training) for module in self.modules.values()]
        buffers = [(module, attribute, module._buffers[attribute]) for module, attribute in self.buffers.values()]
        # An embedding with max_norm rewrites its own weight in the forward pass.
        rewritten = {id(m.weight) for m in self.modules.values() if getattr(m, "max_norm", None) is not None}
        hidden = [(name, tensor, tensor.data) for name, tensor in self.items()]
        try:
            for name, tensor, live in hidden:
                value = values.get(name, live)
                tensor.data = _laid_out_like(live, value, copy=name in self.buffers or id(tensor) in rewritten)
            torch.clear_autocast_cache()
            self.model.eval()
            with torch.no_grad():
                yield
        finally:
            self.model.train(modes[0][1])
            for module, training in modes:
                if module.training != training:
                    module.training = training
            for _, tensor, live in hidden:
                tensor.data = live
            for module, attribute, buffer in buffers:
                module._buffers[attribute] = buffer
            torch.clear_autocast_cache()


def _laid_out_like(live: Tensor, value: Tensor, copy: bool) -> Tensor:
    # Kernels are chosen by memory layout, and another kernel would round differently.
    if value.shape == live.shape and value.stride() != live.stride():
        return torch.empty_like(live).copy_(value)
    return value.to(live.device, live.dtype, copy=copy)


class Structure:
    """A model's submodules, tensor objects and plain attributes, to undo growth or a trial run."""

    def __init__(self, model: nn.Module) -> None:
        self._attributes = [(module, _copied(vars(module))) for module in model.modules()]

    def changed_attributes(self) -> dict[nn.Module, list[str]]:
        changed = {
            module: [key for key, value in vars(module).items() if _differs(before.get(key), value)]
            for module, before in self._attributes
        }
        return {module: keys for module, keys in changed.items() if keys}

    def restore(self) -> None:
        for module, attributes in self._attributes:
            vars(module).update(_copied(attributes))
            for added in vars(module).keys() - attributes.keys():
                del vars(module)[added]


def _copied(attributes: dict[str, object]) -> dict[str, object]:
    def copy(key: str, value: object) -> object:
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            return value.detach().clone()
        if key in ("_modules", "_parameters", "_buffers") and isinstance(value, dict):
            return value.copy()
        return value

    return {key: copy(key, value) for key, value in attributes.items()}


def _differs(before: object, after: object) -> bool:
    if isinstance(after, Tensor):
        return not (isinstance(before, Tensor) and torch.equal(before, after))
    return isinstance(after, int | float | str) and before != after


def owner(tensor_name: str) -> str:
    """The name of the module that holds a tensor."""
    return tensor_name.rpartition(".")[0]


@contextmanager
def fixed_statistics(model: nn.Module) -> Iterator[None]:
    """Make norm layers use their running statistics and leave them alone."""
    layers = [m for m in model.modules() if m.training and getattr(m, "running_mean", None) is not None]
    try:
        for layer in layers:
            layer.training = False
        yield
    finally:
        for layer in layers:
            layer.training = True

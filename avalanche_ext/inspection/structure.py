"""Undo a model's growth."""

from typing import Any

from torch import Tensor, nn

TORCHS_OWN = frozenset(vars(nn.Module()))


class Structure:
    """A model's submodules, tensor objects and plain attributes."""

    def __init__(self, model: nn.Module) -> None:
        self.records = [(module, copied_attributes(vars(module))) for module in model.modules()]

    def restore(self) -> None:
        for module, attributes in self.records:
            vars(module).update(copied_attributes(attributes))
            for added in vars(module).keys() - attributes.keys():
                del vars(module)[added]


def copied_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    def copy(key: str, value: Any) -> Any:
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            return value.detach().clone()
        is_own = key not in TORCHS_OWN or key in ("_modules", "_parameters", "_buffers")
        return value.copy() if is_own and isinstance(value, dict | list | set) else value

    return {key: copy(key, value) for key, value in attributes.items()}

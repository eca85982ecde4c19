"""Point an optimizer at one task's parameters.

Avalanche adds every parameter to the optimizer, also those that the user left out, keeps every old head in it, and
lets momentum carry over to the next experience.
"""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os.path import commonprefix

from torch import nn
from torch.optim import Adagrad, Optimizer


@dataclass(eq=False)
class ParameterGroups:
    """Remembers by name which group the user gave each parameter, because heads are replaced as they grow."""

    by_name: dict[str, int | None]  # None for a parameter that the user left out
    installed: list[nn.Parameter]  # the model's parameters when the optimizer last got them

    @staticmethod
    def of(model: nn.Module, optimizer: Optimizer, rename: Callable[[str], str]) -> "ParameterGroups":
        group_of = {id(p): index for index, group in enumerate(optimizer.param_groups) for p in group["params"]}
        by_name = {rename(name): group_of.get(id(p)) for name, p in model.named_parameters()}
        return ParameterGroups(by_name, list(model.parameters()))

    def install(self, optimizer: Optimizer, parameters: Mapping[str, nn.Parameter]) -> set[str]:
        """Start the optimizer afresh on `parameters`, and return the names that it will train."""
        present = {id(p): index for index, group in enumerate(optimizer.param_groups) for p in group["params"]}
        self.by_name.update({name: present[id(p)] for name, p in parameters.items() if id(p) in present})
        of_model = {id(p) for p in (*self.installed, *parameters.values())}
        if all(group is None for group in self.by_name.values()):  # It was built on another model, as Avalanche allows.
            self.by_name, of_model = dict.fromkeys(parameters, 0), of_model | present.keys()
        groups = {name: self._group(name) for name in parameters}
        left_out = [name for name, p in parameters.items() if groups[name] is None and p.requires_grad]
        if left_out and present.keys() - of_model:
            warnings.warn(
                f"The optimizer lacks {', '.join(left_out[:5])}, and holds parameters that the model lacks. If a layer "
                "was replaced, build the optimizer afterwards: as it is, that layer does not learn.",
                stacklevel=2,
            )
        for index, group in enumerate(optimizer.param_groups):
            others = [p for p in group["params"] if id(p) not in of_model]
            names = [name for name in parameters if groups[name] == index]
            group["params"] = [*(parameters[name] for name in names), *others]
            if "param_names" in group:
                group["param_names"] = names + [""] * len(others)
        optimizer.state.clear()
        if isinstance(optimizer, Adagrad):  # In torch 2.6, only its constructor makes its state.
            fresh = Adagrad([{"params": group["params"]} for group in optimizer.param_groups], **optimizer.defaults)
            optimizer.state.update(fresh.state)
        self.installed = list(parameters.values())
        return {name for name, p in parameters.items() if groups[name] is not None and p.requires_grad}

    def _group(self, name: str) -> int | None:
        if name in self.by_name:
            return self.by_name[name]
        trained = [known for known, group in self.by_name.items() if group is not None]
        return self.by_name[max(trained, key=lambda known: len(commonprefix([known, name])))] if trained else 0

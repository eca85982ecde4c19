"""Cut one task's network loose from Avalanche and from this package."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _NormBase

from avalanche_ext.errors import InputError, is_machine_failure
from avalanche_ext.inspection.heads import from_avalanche, name_classes
from avalanche_ext.inspection.nests import logits_of
from avalanche_ext.inspection.tensors import lazy_copy
from avalanche_ext.serving.fingerprints import made_up
from avalanche_ext.serving.finished import FinishedTasks


def standalone(finished: FinishedTasks, task: int) -> nn.Module:
    """A copy of the task's model, called as `module(x)`. It shares the frozen weights until one is written to."""
    outline, stored = finished.outlines[task], finished.store.values(task)
    frozen = {name for name, parameter in outline.model.parameters.items() if not parameter.requires_grad}
    values = {name: lazy_copy(value) if name in frozen else value.clone() for name, value in stored.items()}
    model = finished.copy(task, values).model.eval()
    columns = _columns_to_keep(finished, task, model)
    if _is_independent(model) and columns is None:
        if hasattr(model, "peft_config"):
            _add_statistics_to_adapter(model)
        return model
    root = _OneTask(model, task if isinstance(model, from_avalanche("MultiTaskModule")) else None, columns)
    _replace_heads(root, task)
    try:
        return fx.GraphModule(root, _graph_of(root)).eval()
    except Exception as untraceable:
        if is_machine_failure(untraceable):
            raise
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)
                return torch.jit.trace(root.eval(), (made_up(finished.outlines[task].inputs, finished.store.device),))
        except Exception as error:
            if is_machine_failure(error):
                raise
            raise InputError(
                f"Cannot export {type(model).__name__}: its forward pass cannot be traced ({untraceable}). "
                "Move that code into a plain nn.Module that the model calls."
            ) from untraceable


@torch.no_grad()
def _columns_to_keep(finished: FinishedTasks, task: int, model: nn.Module) -> int | None:
    """The number of the task's classes, if its head has outputs to spare that we can cut off."""
    outline = finished.outlines[task]
    if not (titles := outline.classes.titles):
        return None
    outputs = finished.call(model, made_up(outline.inputs, finished.store.device), task)
    if logits_of(outputs).shape[1] == len(titles):
        name_classes(model, titles)
    elif isinstance(outputs, Tensor):
        return len(titles)
    else:
        warnings.warn(f"Only the first {len(titles)} logits of this model are classes.", stacklevel=5)
    return None


def _add_statistics_to_adapter(adapted: Any) -> None:
    """A task has batch-norm statistics of its own, but PEFT's file holds only the adapter and its `modules_to_save`."""
    from peft import PeftModel
    from peft.utils import ModulesToSaveWrapper

    base = adapted.get_base_model() if isinstance(adapted, PeftModel) else adapted
    adapter = (adapted.active_adapters if isinstance(adapted, PeftModel) else adapted.active_adapters())[0]
    config, layers = adapted.peft_config[adapter], dict(base.named_modules())
    saved = tuple(f"{name}." for name, layer in layers.items() if isinstance(layer, ModulesToSaveWrapper))
    tracking = (name for name, layer in layers.items() if isinstance(layer, _NormBase) and layer.track_running_stats)
    for name in (names := [name for name in tracking if not name.startswith(saved)]):
        if any(other.endswith(f".{name}") for other in layers.keys() - names):  # PEFT finds layers by such endings.
            warnings.warn(
                f"PEFT's save_pretrained cannot keep the statistics of the layer {name!r}, since another layer's name "
                "ends alike. Save the module's state_dict, or rename that layer.",
                stacklevel=5,
            )
            continue
        base.set_submodule(name, ModulesToSaveWrapper(layers[name], adapter).eval())
        config.modules_to_save = [*(config.modules_to_save or ()), name]


def _is_independent(module: nn.Module) -> bool:
    bases = (base for part in module.modules() for base in type(part).__mro__)
    return not any(base.__module__.split(".")[0] in ("avalanche", "avalanche_ext") for base in bases)


@torch.no_grad()
def _graph_of(root: nn.Module) -> fx.Graph:
    """Runs `root` on a proxy, and records each independent module as one call.

    `fx.Tracer.trace` would do that by patching nn.Module for all threads, and so break their predictions.
    """
    tracer = fx.Tracer()
    tracer.root, tracer.graph, tracer.tensor_attrs = root, fx.Graph(), {}
    leaves = {name: module for name, module in root.named_modules() if _is_independent(module)}

    def record(name: str, /, *args: Any, **kwargs: Any) -> fx.Proxy:
        return tracer.create_proxy("call_module", name, args, kwargs)

    try:
        for name, module in leaves.items():
            vars(module)["_call_impl"] = partial(record, name)  # In place of `forward`, the hooks would run twice.
        tracer.graph.output(tracer.create_arg(root(tracer.create_proxy("placeholder", "x", (), {}))))
    finally:
        for module in leaves.values():
            vars(module).pop("_call_impl", None)
    return tracer.graph


class _OneTask(nn.Module):
    def __init__(self, model: nn.Module, task: int | None, columns: int | None) -> None:
        super().__init__()
        self.model, self.task, self.columns = model, task, columns

    def forward(self, x: Tensor) -> Tensor:
        logits = self.model(x) if self.task is None else self.model(x, self.task)
        return logits if self.columns is None else logits[:, : self.columns]


class _Head(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear

    def forward(self, x: Tensor, *_: object, **__: object) -> Tensor:
        return self.linear(x)

    forward_single_task = forward


@torch.no_grad()
def _replace_heads(parent: nn.Module, task: int) -> None:
    child: Any
    for name, child in parent.named_children():
        if type(child) is from_avalanche("MultiHeadClassifier"):
            linear, active = child.classifiers[str(task)].classifier, child._buffers[f"active_units_T{task}"]
        elif type(child) is from_avalanche("IncrementalClassifier"):
            linear, active = child.classifier, child.active_units
        else:
            _replace_heads(child, task)
            continue
        if child.masking:
            linear.weight[active == 0], linear.bias[active == 0] = 0, child.mask_value
        parent._modules[name] = _Head(linear)

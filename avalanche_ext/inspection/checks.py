"""Refuse a model whose finished tasks could not be kept apart."""

from collections.abc import Callable, Iterator

import torch
from torch import nn

from avalanche_ext.errors import UnsafeModelError
from avalanche_ext.inspection.attributes import Logits, changed_attributes, plain_attributes
from avalanche_ext.inspection.heads import from_avalanche
from avalanche_ext.inspection.roles import Uses
from avalanche_ext.inspection.tensors import NamedTensors


def check_copyable(live: NamedTensors) -> None:
    _refuse(list(_cannot_be_copied(live)))


def check_model(live: NamedTensors, copy: Callable[[], NamedTensors], logits: Logits) -> None:
    _refuse([*_shared_memory(live), *_outside_references(live, copy(), logits), *_hidden_state(copy(), logits)])


def _refuse(problems: list[str]) -> None:
    if problems:
        raise UnsafeModelError("This model cannot be protected:\n" + "\n".join(f"- {p}" for p in problems))


def _cannot_be_copied(model: NamedTensors) -> Iterator[str]:
    for name, module in model.modules.items():
        if isinstance(module, torch.jit.ScriptModule):
            yield f"{name or 'the model'} is TorchScript, whose layers cannot be seen. Pass its source module."
            return
        if isinstance(module, from_avalanche("TrainEvalModel")):
            yield (
                f"{name or 'the model'} is a TrainEvalModel, whose evaluation head is not trained with its task. "
                "Use one classifier for both."
            )
    for name, tensor in model.items():
        if nn.parameter.is_lazy(tensor):
            yield f"{name} is lazy and has no shape yet. Run one batch through the model first."
        elif tensor.layout != torch.strided or tensor.is_quantized:
            yield f"{name} is sparse or quantized. Store it as a dense tensor."


def _shared_memory(model: NamedTensors) -> Iterator[str]:
    first_at: dict[int, str] = {}
    for name, tensor in model.parameters.items():
        if tensor.numel() and (other := first_at.setdefault(tensor.data_ptr(), name)) != name:
            yield f"{name} shares memory with {other}. Tie them by assigning the same Parameter to both."


def _outside_references(live: NamedTensors, copy: NamedTensors, logits: Logits) -> Iterator[str]:
    with Uses(live) as uses:
        logits(copy.model.eval())
    if uses.used:
        yield (
            f"{', '.join(list(uses.used)[:5])} is reached from outside the model, as through a global variable. "
            "Reach it through `self`, or through `strategy.model`."
        )


def _hidden_state(copy: NamedTensors, logits: Logits) -> Iterator[str]:
    """The same parameters and buffers must give the same output after a pass in training mode."""
    buffers, before = copy.snapshot_buffers(), logits(copy.model.eval()).clone()
    attributes = plain_attributes(copy)
    logits(copy.model.train())
    copy.model.eval()
    copy.assign(buffers)
    if not torch.allclose(before, logits(copy.model), rtol=1e-5, atol=1e-6, equal_nan=True):
        fix = "outside its parameters and buffers, and the output depends on it. Keep it with register_buffer."
        for name, changed in (changed_attributes(attributes, plain_attributes(copy)) or {"": {"state": 0}}).items():
            yield f"{name or 'the model'} changes {', '.join(changed)} {fix}"

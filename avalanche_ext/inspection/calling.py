"""The one way in which a model is called on inputs."""

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from avalanche_ext.inspection.copies import with_values
from avalanche_ext.inspection.heads import from_avalanche, unwrapped
from avalanche_ext.inspection.nests import Nest, row_count, tensors_in
from avalanche_ext.inspection.targets import SPAN_KEYS
from avalanche_ext.inspection.tensors import NamedTensors


class ModelCall:
    """Calls a model, or any copy of it, with the task label if it takes one.

    Given a tensor of labels, Avalanche pads logits with zeros to the widest head, so that a later task's classes
    could outvote an old task's. One plain label avoids that, and is faster.
    """

    def __init__(self, model: nn.Module) -> None:
        self.is_multi_task = isinstance(unwrapped(model), from_avalanche("MultiTaskModule"))
        self._takes_one_label: bool | None = None
        generates = getattr(unwrapped(model), "can_generate", bool)()
        # An encoder-decoder model makes its decoder's inputs from the labels.
        self.reads_labels = generates and getattr(unwrapped(model).config, "is_encoder_decoder", False)

    def __call__(self, model: nn.Module, x: Nest, task: int, labels: Nest = None) -> Nest:
        """`labels` are for a model that computes its own loss."""
        if self.reads_labels and labels is None and isinstance(x, Mapping) and "decoder_input_ids" not in x:
            return _without_labels(model, x)
        if not self.is_multi_task:
            return model(x) if labels is None and isinstance(x, torch.Tensor) else _spread(model, x, labels)
        if self._takes_one_label is None:
            self._takes_one_label = _accepts_one_label(unwrapped(model), x, task)
        if self._takes_one_label:
            return model(x, task)
        outputs = model(x, torch.full((row_count(x),), task, device=next(tensors_in(x)).device))
        heads = [m for m in model.modules() if isinstance(m, from_avalanche("MultiHeadClassifier"))]
        if len(heads) == 1 and isinstance(outputs, torch.Tensor):
            return outputs[:, : len(heads[0].get_parameter(f"classifiers.{task}.classifier.weight"))]
        return outputs


def _without_labels(model: nn.Module, x: Mapping[str, Any]) -> Nest:
    """A model that cannot make its decoder's inputs from `x` alone, such as T5, predicts its first token."""
    try:
        return _spread(model, x, None)
    except ValueError:
        start = getattr(unwrapped(model).config, "decoder_start_token_id", None) or 0
        first = torch.full((row_count(x), 1), start, device=next(tensors_in(x)).device)
        return _spread(model, {**x, "decoder_input_ids": first}, None)


def _spread(model: nn.Module, x: Nest, labels: Nest) -> Nest:
    """A dict goes by keyword and a tuple by position, unless `forward` takes it whole."""
    parameters = _parameters(type(unwrapped(model)).forward)
    is_span = isinstance(labels, Mapping) and set(labels) <= set(SPAN_KEYS)
    named = labels if is_span else {} if labels is None else {"labels": labels}
    first, *others = parameters
    is_open = first.kind in (first.VAR_POSITIONAL, first.VAR_KEYWORD)
    if isinstance(x, Mapping) and (is_open or first.name in x or first.default is None):
        return model(**{**x, **named})
    if isinstance(x, list | tuple) and (is_open or (len(x) <= len(parameters) and _are_inputs(others[: len(x) - 1]))):
        return model(*x, **named)
    return model(x, **named)


@lru_cache(maxsize=64)
def _parameters(forward: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(forward).parameters.values())[1:]


def _are_inputs(parameters: list[inspect.Parameter]) -> bool:
    return bool(parameters) and all(p.default in (p.empty, None) and p.name != "labels" for p in parameters)


def _accepts_one_label(model: nn.Module, x: Nest, task: int) -> bool:
    if any(map(nn.parameter.is_lazy, model.parameters())):
        return True
    try:
        with torch.no_grad():
            with_values(NamedTensors(model), {}).model.eval()(x, task)
    except (TypeError, AttributeError, NotImplementedError):
        return False
    return True

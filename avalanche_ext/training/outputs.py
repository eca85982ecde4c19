"""What the criterion and the metrics get of a model that returns more than logits."""

from collections.abc import Mapping

from torch import Tensor, nn

from avalanche_ext.errors import InputError
from avalanche_ext.inspection.nests import Nest, logits_of, tensors_in


def for_criterion(outputs: Nest, criterion: object) -> Nest:
    """Logits for torch's losses, and of Hugging Face's outputs. With no criterion, the model's loss comes along."""
    if criterion is None:
        return {"loss": _own_loss(outputs), "logits": logits_of(outputs)}
    if isinstance(outputs, Tensor):
        return outputs
    takes_a_tensor = type(criterion).__module__ == nn.CrossEntropyLoss.__module__
    return logits_of(outputs) if takes_a_tensor or hasattr(outputs, "to_tuple") else outputs


def _own_loss(outputs: Nest) -> Tensor | None:
    named = outputs.get("loss") if isinstance(outputs, Mapping) else None
    return next((tensor for tensor in tensors_in([named, outputs]) if not tensor.dim()), None)


def loss_of(outputs: Mapping[str, Tensor | None]) -> Tensor:
    if (loss := outputs["loss"]) is None:
        raise InputError("With criterion=None the model must return its loss when given `labels`. Pass a criterion.")
    return loss

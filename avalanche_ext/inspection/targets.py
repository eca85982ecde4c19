"""The one place that decides what a batch's targets are. The metrics, the router and the transfer parts ask it."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor, nn

from avalanche_ext.errors import InputError
from avalanche_ext.inspection.nests import Nest, logits_of, take_rows

SPAN_KEYS = ("start_positions", "end_positions")  # the targets of a Hugging Face model that answers questions


class Kind(Enum):
    CLASSES = auto()  # one class id per sample
    TOKENS = auto()  # one class id per token or pixel
    SOFT_LABELS = auto()  # a probability per class, which may be one-hot
    BINARY_LABELS = auto()  # a yes or no per output
    REAL = auto()  # numbers to regress
    OTHER = auto()  # a nest of tensors, which only the criterion understands


def is_id_column(column: object) -> bool:
    """Whether a column of a batch has one whole number per sample."""
    return isinstance(column, Tensor) and column.dim() == 1 and not column.is_floating_point()


def is_torch_loss(criterion: object) -> bool:
    return type(criterion).__module__ == nn.CrossEntropyLoss.__module__


@dataclass(frozen=True)
class Targets:
    """Reads targets as this criterion and this model do."""

    criterion: object
    model: nn.Module | None = None

    def kind(self, y: Nest, logits: Tensor | None = None) -> Kind:
        """Without the logits, floats count as real numbers: only their shapes show that they stand for classes."""
        if not isinstance(y, Tensor):
            return Kind.OTHER
        if logits is not None and y.numel() == logits.numel():
            return self._kind_per_output(y.reshape(len(logits), -1) if logits.dim() < 3 else y.reshape(logits.shape))
        if y.is_floating_point() and (logits is None or not bool((y == y.round()).all())):
            return Kind.REAL
        return Kind.CLASSES if y.dim() == 1 else Kind.TOKENS

    @property
    def need_tensors(self) -> bool:
        """A criterion of the user's own might take targets of any type."""
        return self.criterion is None or is_torch_loss(self.criterion)

    def are_classes(self, y: Nest) -> bool:
        return self.kind(y) == Kind.CLASSES

    def are_soft(self, y: Nest) -> bool:
        """Whether each row gives the probabilities of classes."""
        is_table = isinstance(y, Tensor) and y.is_floating_point() and y.dim() == 2 and y.shape[1] > 1
        reads_classes = isinstance(self.criterion, nn.CrossEntropyLoss | nn.KLDivLoss) or not self.need_tensors
        return is_table and reads_classes and bool(((y >= 0).all(1) & ((y.sum(1) - 1).abs() < 0.01)).all())

    @property
    def wants_class_ids(self) -> bool:
        return isinstance(self.criterion, nn.CrossEntropyLoss | nn.NLLLoss)

    @property
    def may_be_classified(self) -> bool:
        """False under a loss of the user's own, whose whole numbers may be identities, and the outputs embeddings."""
        return self.need_tensors or self.criterion in (nn.functional.cross_entropy, nn.functional.nll_loss)

    def counted(self, y: Tensor) -> Tensor:
        """False where a class id is the one that the criterion ignores."""
        return y != self.ignored

    @property
    def ignored(self) -> int:
        return getattr(self.criterion, "ignore_index", -100)

    def counted_rows(self, batch: list[Nest]) -> list[Nest]:
        """The batch without the samples that the criterion ignores, unless that would leave none."""
        counted = self.counted(batch[1]) if self.are_classes(batch[1]) else None
        return take_rows(batch, counted) if counted is not None and counted.any() and not counted.all() else batch

    def for_torchs_loss(self, logits: Tensor, y: Nest) -> tuple[Tensor, Nest]:
        """Torch's losses want the classes along the second axis, and a model of text has them along the last."""
        if self.wants_class_ids:
            scores, wanted = self.aligned(logits, y)
            if self.kind(wanted) == Kind.TOKENS and self.class_axis(scores, wanted) == -1:
                return scores.movedim(-1, 1), wanted
        return logits, y

    def require_outputs_for(self, y: Nest, outputs: Nest) -> None:
        """Raises InputError if `y` has a class for which the model has no output."""
        logits = logits_of(outputs)
        is_column = isinstance(y, Tensor) and y.shape[1:] == (1,) and not y.is_floating_point()
        if is_column and self.wants_class_ids and logits.dim() == 2:
            raise InputError("Each label has the shape (1,), and the criterion needs a single number. Flatten them.")
        if (self.criterion is None or self.wants_class_ids) and self.kind(y) in (Kind.CLASSES, Kind.TOKENS):
            logits, y = self.aligned(logits, y)
            width = logits.shape[axis] if (axis := self.class_axis(logits, y)) else 1
            odd = y[self.counted(y) & ((y < 0) | (y >= width))]
            if odd.numel() and (width > 1 or (axis and self.wants_class_ids)):
                raise InputError(
                    f"A sample has the class {int(odd[0])}, but the model has outputs only for the classes 0 to "
                    f"{width - 1}. Widen its last layer, or number the classes from 0. Under learn(), a last nn.Linear "
                    "grows by itself, unless it is frozen."
                )

    def aligned(self, outputs: Nest, y: Nest) -> tuple[Tensor, Nest]:
        """The logits, and the targets that they predict.

        A Hugging Face model that generates text is given its inputs as labels, and predicts each next token. Under
        prompt tuning, its logits begin with virtual tokens that have no labels.
        """
        logits, config = logits_of(outputs), getattr(self.model, "config", None)
        if isinstance(y, Mapping) and tuple(y) == SPAN_KEYS:
            return logits, torch.stack([y[key].flatten() for key in SPAN_KEYS], 1)
        if getattr(self.model, "can_generate", bool)() and not getattr(config, "is_encoder_decoder", False):
            return logits[:, -y.shape[1] : -1], y[:, 1:]
        return logits, y

    def class_axis(self, logits: Tensor, y: Tensor) -> int | None:
        """The axis of `logits` that runs over classes, or None if no axis leaves the shape of the class ids `y`."""
        wanted = [size for size in y.shape[1:] if size > 1]
        others = {1: logits.shape[2:], -1: logits.shape[1:-1]}
        axes = [axis for axis, sizes in others.items() if [size for size in sizes if size > 1] == wanted]
        if logits.dim() < 2 or not axes:
            return None
        # Both axes fit if there are as many tokens as classes. Torch takes the second, and text models the last.
        is_torchs = self.wants_class_ids and not hasattr(self.model, "config")
        return axes[0] if is_torchs or logits.dim() > 3 else axes[-1]

    def _kind_per_output(self, y: Tensor) -> Kind:
        if y.shape[1] > 1 and isinstance(self.criterion, nn.CrossEntropyLoss | nn.KLDivLoss):
            return Kind.SOFT_LABELS
        if not (bool(((y == 0) | (y == 1)).all()) or isinstance(self.criterion, nn.BCEWithLogitsLoss | nn.BCELoss)):
            return Kind.REAL
        is_one_hot = y.shape[1] > 1 and bool(((y.sum(1) - 1).abs() < 1e-3).all())
        return Kind.SOFT_LABELS if is_one_hot else Kind.BINARY_LABELS

"""The one place that decides what a batch's targets are. The metrics, the router and the transfer parts ask it."""

from dataclasses import dataclass
from enum import Enum, auto

from torch import Tensor, nn

from avalanche_ext.inspection.nests import Nest, logits_of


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

    def are_classes(self, y: Nest) -> bool:
        return self.kind(y) == Kind.CLASSES

    def counted(self, y: Tensor) -> Tensor:
        """False where a class id is the one that the criterion ignores."""
        return y != getattr(self.criterion, "ignore_index", -100)

    def aligned(self, outputs: Nest, y: Nest) -> tuple[Tensor, Nest]:
        """The logits, and the targets that they predict.

        A Hugging Face model that generates text is given its inputs as labels, and predicts each next token. Under
        prompt tuning, its logits begin with virtual tokens that have no labels.
        """
        logits, config = logits_of(outputs), getattr(self.model, "config", None)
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
        is_torchs = isinstance(self.criterion, nn.CrossEntropyLoss | nn.NLLLoss) and not hasattr(self.model, "config")
        return axes[0] if is_torchs or logits.dim() > 3 else axes[-1]

    def _kind_per_output(self, y: Tensor) -> Kind:
        if y.shape[1] > 1 and isinstance(self.criterion, nn.CrossEntropyLoss | nn.KLDivLoss):
            return Kind.SOFT_LABELS
        if not (bool(((y == 0) | (y == 1)).all()) or isinstance(self.criterion, nn.BCEWithLogitsLoss | nn.BCELoss)):
            return Kind.REAL
        is_one_hot = y.shape[1] > 1 and bool(((y.sum(1) - 1).abs() < 1e-3).all())
        return Kind.SOFT_LABELS if is_one_hot else Kind.BINARY_LABELS

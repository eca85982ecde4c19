"""The bookkeeping that makes a masked step cost little more than a plain one. masks.py says when each method runs.

The model's parameter holds the masked weight, so the forward pass and the optimizer run as usual. Its gradient is known
at every position, so the scores need no graph of their own. Masks are numbers here, because on a CPU multiplying is
several times faster than `where`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_ext.store.masks import through_mask

THRESHOLD_SAMPLES = 2048
# Every layer's scores start in one range. Adam's steps ignore scale, so the narrow range of a wide layer's initial
# weights would let one step redraw much of its mask, which switches its ReLUs off for good.
SCORE_RANGE = 0.25


def top_share(values: Tensor, share: float, among: Tensor | None = None) -> Tensor:
    """A mask of exactly the largest `share` of `values`, or of those where `among` is set."""
    candidates = values.numel() if among is None else int(among.sum())
    flat = (values if among is None else values.masked_fill(~among, -torch.inf)).reshape(-1)
    chosen = flat.topk(round(share * candidates), sorted=False).indices
    return torch.zeros_like(flat, dtype=torch.bool).index_fill_(0, chosen, True).reshape(values.shape)


class MaskedWeight:
    """`dense` holds every value, and `weight` shows them through `mask`. Outside the mask it shows `base`, or zero."""

    def __init__(
        self, weight: nn.Parameter, dense: Tensor, base: Tensor | None, density: float, first_mask: Tensor | None
    ) -> None:
        self.weight, self.base, self.density = weight, base, density
        self.dense = torch.empty_like(weight).copy_(dense)
        # Bytes, not bools, which multiply slowly, and not floats, which would take three more copies of the model.
        self._trainable = torch.ones_like(self.dense, dtype=torch.uint8)
        self._summed_gradient = torch.zeros_like(self.dense)
        self.scores = torch.rand_like(self.dense, dtype=torch.float32)
        if first_mask is not None:  # The scores are ordered so that they give this mask.
            self.scores.copy_(torch.where(first_mask, 1 - density * self.scores, (1 - density) * self.scores))
        self.scores *= SCORE_RANGE
        self._sampled = torch.randint(weight.numel(), (THRESHOLD_SAMPLES,), device=weight.device)
        self.write_masked_weight(top_share(self.scores, density) if first_mask is None else first_mask)

    def freeze(self, used: Tensor) -> None:
        self._trainable.copy_(~used)
        self.write_masked_weight(self.mask)

    def used(self) -> Tensor:
        return self._trainable == 0

    def unfreeze(self, shared: Tensor) -> None:
        self._trainable |= shared
        self.write_masked_weight(self.mask)

    def revert_frozen_weights(self) -> None:
        """Undoes the optimizer's step on frozen and masked-out weights. Call it without gradients."""
        torch.addcmul(self._fixed_values, self._is_moving, self.weight, out=self.weight)

    def summed_steps(self) -> Tensor:
        """The steps since `weight` was last written, which `dense` does not have yet."""
        return (self.weight.detach() - self.dense).mul_(self._is_moving)

    def set_score_gradient(self) -> None:
        """The straight-through gradient: the masked weight's gradient times what the mask switches on."""
        gradient = self._summed_gradient.nan_to_num_(0, 0, 0)  # A user's own loss scaling overflows now and then.
        self.scores.grad = gradient.mul_(self.dense if self.base is None else self.dense - self.base).float()

    def remask(self, exact: bool) -> None:
        """Takes the top scores. While they still move, a threshold from a sample of them spares the selection."""
        self._summed_gradient.zero_()
        self.scores.abs_()
        if exact or self.scores.numel() <= THRESHOLD_SAMPLES or self.density == 1:
            self.write_masked_weight(top_share(self.scores, self.density))
        else:
            rank = max(1, round((1 - self.density) * THRESHOLD_SAMPLES))
            # On a GPU, some versions of torch refuse `kthvalue` in deterministic mode.
            threshold = self.scores.take(self._sampled).topk(rank, largest=False, sorted=False).values.max()
            self.write_masked_weight(torch.gt(self.scores, threshold, out=torch.empty_like(self.dense)))

    def drop_scores(self) -> None:
        """Once the mask is final, their memory is free for the work that ends the task."""
        self.scores = self._summed_gradient = self.dense.new_empty(0)

    @torch.no_grad()
    def write_masked_weight(self, mask: Tensor) -> None:
        if mask.dtype != self.dense.dtype:
            mask = torch.empty_like(self.dense).copy_(mask)
        self.mask = mask.to(torch.int8)  # From floats, this is eight times faster than uint8.
        shown = through_mask(self.dense, mask, self.base)
        self._is_moving = mask.mul_(self._trainable)
        self.weight.copy_(shown)
        self._fixed_values = shown.addcmul_(shown, self._is_moving, value=-1)
        self.note_own_write()

    def note_own_write(self) -> None:
        self._version = self.weight._version

    def was_written_by_others(self) -> bool:
        return self._version != self.weight._version

    @torch.no_grad()
    def adopt_written_weight(self) -> None:
        """Follows a weight that another plugin wrote, as early stopping does, as far as the frozen values allow."""
        written = self.weight.detach().clone()
        distance = (written if self.base is None else written - self.base).abs()
        # An average over the task's steps also holds weights that only earlier masks had.
        is_too_dense = not self.scores.numel() and distance.count_nonzero() > round(self.density * distance.numel())
        self.write_masked_weight(top_share(distance, self.density) if is_too_dense else distance != 0)
        self.weight.copy_(written)
        self.revert_frozen_weights()

    def __getstate__(self) -> dict[str, Any]:
        # An unpickled weight counts its versions afresh, which must not look like another plugin's write.
        return vars(self) | {"_version": self._version - self.weight._version}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _version=state["_version"] + state["weight"]._version)


def accumulate_gradients(
    weights: Iterable[MaskedWeight], unless_overflowed: Callable[[Sequence[Tensor]], Sequence[Tensor]]
) -> None:
    """Adds this step's gradients to those that the scores will learn from."""
    pairs = [(each._summed_gradient, each.weight.grad.to_dense()) for each in weights if each.weight.grad is not None]
    if pairs:
        sums, gradients = zip(*pairs, strict=True)
        torch._foreach_add_(sums, list(unless_overflowed(gradients)))

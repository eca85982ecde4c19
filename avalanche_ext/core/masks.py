"""Train a weight through a learnt top-c mask (OSN's Eq. 1-3, 6 and 7)."""

import torch
from torch import Tensor, nn

from avalanche_ext.core.subspace import NullSpace

THRESHOLD_FROM = 2048
# Every layer's scores start in one range. Adam's steps ignore scale, so the narrow range of a wide layer's initial
# weights would let one step redraw much of its mask, which switches its ReLUs off for good.
SCORE_RANGE = 0.25


def top_share(values: Tensor, share: float, among: Tensor | None = None) -> Tensor:
    """A mask of exactly the largest `share` of `values`, or of those where `among` is set."""
    candidates = values.numel() if among is None else int(among.sum())
    flat = (values if among is None else values.masked_fill(~among, -torch.inf)).reshape(-1)
    chosen = flat.topk(round(share * candidates), sorted=False).indices
    return torch.zeros_like(flat, dtype=torch.bool).index_fill_(0, chosen, True).reshape(values.shape)


def through_mask(dense: Tensor, mask: Tensor, base: Tensor | None) -> Tensor:
    """`dense` where the mask is set; elsewhere zero, or a pretrained weight's `base`."""
    mask = mask.to(dense.dtype)
    return dense * mask if base is None else torch.lerp(base, dense, mask)


class MaskedWeight:
    """The model's parameter holds the masked weight, and the optimizer steps it as usual. `dense` holds all values.

    The gradient of a masked weight is known at every position, so the scores' straight-through gradient needs no
    graph of its own. Masks are numbers here because multiplying is several times faster than `where` on a CPU.
    """

    def __init__(
        self, weight: nn.Parameter, dense: Tensor, base: Tensor | None, density: float, start: Tensor | None
    ) -> None:
        self.weight, self.base, self.density = weight, base, density
        self.dense = torch.empty_like(weight).copy_(dense)
        self.null_space: NullSpace | None = None
        # Bytes, not bools, which multiply slowly, and not floats, which would take three more copies of the model.
        self._trainable = torch.ones_like(self.dense, dtype=torch.uint8)
        self._shared = torch.zeros_like(self._trainable)
        self._pull = torch.zeros_like(self.dense)
        self.scores = torch.rand_like(self.dense, dtype=torch.float32)
        if start is not None:  # ordered so that `start` is the first mask
            self.scores.copy_(torch.where(start, 1 - density * self.scores, (1 - density) * self.scores))
        self.scores *= SCORE_RANGE
        self._sampled = torch.randint(weight.numel(), (THRESHOLD_FROM,), device=weight.device)
        self._show(top_share(self.scores, density) if start is None else start)

    def partition(self, used: Tensor, shared: Tensor) -> None:
        """Freeze the weights that earlier tasks use, except the `shared` ones among them."""
        self._trainable.copy_(~used | shared)
        self._shared.copy_(shared)
        self._show(self.mask)

    def note_gradient(self) -> None:
        if self.weight.grad is not None:
            self._pull += self.weight.grad

    def hold(self) -> None:
        """Undo the optimizer's step on frozen and masked-out weights. Call without gradients."""
        torch.addcmul(self._still, self._moving, self.weight, out=self.weight)

    def absorb(self) -> None:
        """Move the steps since the last call into `dense`: ΔW = step ⊙ (1 - M) + (step ⊙ M ⊙ m) P."""
        step = (self.weight.detach() - self.dense).mul_(self._moving)
        if self.null_space is not None:
            shared_step = step * self._shared
            step.sub_(shared_step).add_(self.null_space.project(shared_step))
        self.dense += step

    def set_score_gradient(self) -> None:
        self._pull.nan_to_num_(0, 0, 0)  # A user's own loss scaling lets gradients overflow now and then.
        self.scores.grad = self._pull.mul_(self.dense if self.base is None else self.dense - self.base).float()

    def remask(self, exact: bool) -> None:
        """Take the top-c scores. While they still move, a threshold from a sample spares the selection."""
        self._pull.zero_()
        self.scores.abs_()
        if exact or self.scores.numel() <= THRESHOLD_FROM or self.density == 1:
            self._show(top_share(self.scores, self.density))
        else:
            rank = max(1, round((1 - self.density) * THRESHOLD_FROM))
            threshold = self.scores.take(self._sampled).kthvalue(rank).values
            self._show(torch.gt(self.scores, threshold, out=torch.empty_like(self.dense)))

    def drop_scores(self) -> None:
        """Once the mask is final, their memory is free for what ends the task."""
        self.scores = self._pull = self.dense.new_empty(0)

    def keep_mask(self) -> None:
        self._show(self.mask)

    @torch.no_grad()
    def adopt(self) -> None:
        """Follow weights that someone else wrote, as early stopping does, as far as the frozen ones allow."""
        written = self.weight.detach().clone()
        distance = (written if self.base is None else written - self.base).abs()
        # An average over the task's steps also holds weights that only earlier masks had.
        is_too_dense = not self.scores.numel() and distance.count_nonzero() > round(self.density * distance.numel())
        self._show(top_share(distance, self.density) if is_too_dense else distance != 0)
        self.weight.copy_(written)
        self.hold()

    @torch.no_grad()
    def _show(self, mask: Tensor) -> None:
        if mask.dtype != self.dense.dtype:
            mask = torch.empty_like(self.dense).copy_(mask)
        self.mask = mask.to(torch.int8)  # From floats, eight times faster than uint8.
        shown = through_mask(self.dense, mask, self.base)
        self._moving = mask.mul_(self._trainable)
        self.weight.copy_(shown)
        self._still = shown.addcmul_(shown, self._moving, value=-1)

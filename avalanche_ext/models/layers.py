"""The backbones' stand-ins for layers of torch that are slow, wrong in evaluation, or not repeatable on a GPU."""

from typing import Any

import torch
from torch import Tensor, nn

from avalanche_ext.core.devices import on_solving_device

Dropout = nn.Dropout  # Checkpoints of version 0.3 and earlier name it here.


def _survivors(x: Tensor, p: float) -> Tensor:
    """Ones and, with probability `p`, zeros, laid out as `x`. A CPU draws 16 bits per value far sooner than floats."""
    kept = torch.empty_like(x)
    if not x.is_cpu:
        return kept.bernoulli_(1 - p)
    bits = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    return kept.copy_(bits.ge_(round(p * 2**16) - 2**15).as_strided(kept.shape, kept.stride()))


class _DropBeforeRelu(torch.autograd.Function):
    """A later ReLU gives dropped values no gradient, so the mask need not be kept or applied again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float) -> Tensor:
        return _survivors(x, p).mul_(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


class DroppedMaxPool(nn.Module):
    """ReLU, dropout and 2×2 max pooling. In evaluation it gives that output's expected value.

    Pooling picks the survivors that dropout scaled up, so merely switching dropout off shifts the next layer's
    input, and running statistics no longer fit. The published code hides that by normalising each test batch.
    """

    expected_value = True

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        p = self.p
        if self.training:
            return nn.functional.max_pool2d(_DropBeforeRelu.apply(x, p), 2).relu() / (1 - p)
        x = x.relu()
        if not self.expected_value:
            return nn.functional.max_pool2d(x, 2)
        a, b, c, d = x[..., :-1:2, :-1:2], x[..., :-1:2, 1::2], x[..., 1::2, :-1:2], x[..., 1::2, 1::2]
        a, b, c, d = a.maximum(b), a.minimum(b), c.maximum(d), c.minimum(d)
        a, c, b, d = a.maximum(c), a.minimum(c), b.maximum(d), b.minimum(d)
        # The k-th largest value wins if the k - 1 above it are dropped; its own survival cancels its scaling.
        return a.add(b.maximum(c), alpha=p).add(b.minimum(c), alpha=p**2).add(d, alpha=p**3)


class AveragePool(nn.Module):
    """Adaptive average pooling to `size` × `size`. On a GPU, torch's own has no deterministic backward pass."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu:
            return nn.functional.adaptive_avg_pool2d(x, self.size)
        identities = (on_solving_device(torch.eye(side, dtype=x.dtype, device=x.device)) for side in x.shape[-2:])
        rows, columns = (nn.functional.adaptive_avg_pool1d(each, self.size).to(x.device) for each in identities)
        return rows.T @ x @ columns


def use_batch_statistics(model: nn.Module) -> None:
    """Evaluate as GPM's and STIL's released code does: each batch is normalised by its own statistics."""
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.track_running_stats = False
            layer.running_mean = layer.running_var = layer.num_batches_tracked = None
        elif isinstance(layer, DroppedMaxPool):
            layer.expected_value = False


def _normalised(x: Tensor, band: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the sum s of Krizhevsky's formula, and s to the power of -0.75."""
    total = ((x * x) @ band).add_(1)
    root = total.rsqrt()
    scale = root.sqrt().mul_(root)
    return x * scale, total, scale


class _ResponseNorm(torch.autograd.Function):
    """Passes over the activations half as often as autograd would."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, band: Tensor) -> Tensor:
        output, total, scale = _normalised(x, band)
        ctx.save_for_backward(x, band, total, scale)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        x, band, total, scale = ctx.saved_tensors
        direct = gradients[0] * scale
        return direct.addcmul_(x, (direct * x).div_(total) @ band.T, value=-1.5), None


class ResponseNorm(nn.Module):
    """Local response norm with β = 0.75, as a product with a band matrix. Torch's own takes half of LeNet's step."""

    def __init__(self, size: int, alpha: float) -> None:
        super().__init__()
        self.size, self.alpha = size, alpha

    def forward(self, x: Tensor) -> Tensor:
        channels = x.shape[1]
        band = (
            x.new_full((channels, channels), self.alpha / self.size).tril(self.size // 2).triu(-((self.size - 1) // 2))
        )
        x = x.movedim(1, -1)
        return (_ResponseNorm.apply(x, band) if x.requires_grad else _normalised(x, band)[0]).movedim(-1, 1)

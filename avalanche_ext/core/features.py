"""Fixed features of inputs. Nothing trains them, so statistics of them never go stale."""

import hashlib
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_ext.core.devices import on_solving_device

MAX_INPUTS = 4096
MAX_SIDE = 32
PATCH, STRIDE, CELLS = 4, 2, 3
PATCH_FEATURES = 2 * CELLS**2  # of one filter
_MAX_PATCHES, _ROUNDS = 50_000, 8
_FLAT_PATCH = 0.05  # A patch of much less contrast than the average is not scaled up.
_THRESHOLD = 0.55  # in deviations of a filter's response
_CELL_WIDTH = 0.4
_CHUNK = 16  # images, whose responses fit the processor's cache


def flattened(x: Tensor) -> Tensor:
    flat = x.reshape(len(x), -1).float()
    return (
        F.adaptive_avg_pool1d(on_solving_device(flat), MAX_INPUTS).to(x.device) if flat.shape[1] > MAX_INPUTS else flat
    )


def expanded(x: Tensor, size: int) -> Tensor:
    """`size` random ReLUs of each row's direction."""
    return (F.normalize(x, dim=1) @ _signs(x.shape[1], size, x.device)).relu_()


@lru_cache(maxsize=2)
def _signs(inputs: int, size: int, device: torch.device) -> Tensor:
    """From a hash, since a random generator may give other numbers on another device or version."""
    stream = hashlib.shake_256(b"avalanche-ext router").digest(-(-inputs * size // 8))
    bits = np.unpackbits(np.frombuffer(stream, np.uint8), count=inputs * size)
    with torch.inference_mode(False):
        return torch.from_numpy(bits).reshape(inputs, size).to(device, torch.float32).mul_(2).sub_(1)


def fit_filters(images: Tensor, count: int) -> list[Tensor]:
    """Patches' mean, their whitening, and the main directions among whitened ones (after Coates and Ng, 2012)."""
    patches = _patches(images).flatten(0, 2)
    patches = patches[torch.randperm(len(patches))[:_MAX_PATCHES]]
    centre = patches.mean(0)
    variances, axes = torch.linalg.eigh((patches - centre).T.cov(correction=0))
    whitening = axes * (variances + 0.005 * variances.mean() + 1e-12).rsqrt() @ axes.T
    white = (patches - centre) @ whitening
    whitening /= white.norm(dim=1).mean() + 1e-12
    white, filters = F.normalize(white, dim=1), F.normalize(torch.randn(count, len(centre)).to(white), dim=1)
    for _ in range(_ROUNDS):
        matches = white @ filters.T
        nearest = matches.abs().argmax(1, keepdim=True)
        filters = F.normalize(filters.index_add(0, nearest[:, 0], white * matches.gather(1, nearest).sign()), dim=1)
    return [centre, whitening, filters / ((white @ filters.T).std() + 1e-12)]


def pooled_patches(images: Tensor, centre: Tensor, whitening: Tensor, filters: Tensor) -> Tensor:
    """How strongly each filter and its negative fire, around each point of a grid over the image."""
    patches = _patches(images)
    pooling = torch.kron(*map(_cells, patches.shape[1:3])).to(patches.device)
    white = (patches.flatten(1, 2) - centre) @ whitening
    white /= white.square().sum(2, keepdim=True).add_(_FLAT_PATCH).sqrt_()
    pooled = []
    for chunk in white.split(_CHUNK if white.is_cpu else len(white)):
        fired = F.softshrink(chunk @ filters.T, _THRESHOLD)
        pooled.append(torch.cat([pooling @ fired.relu(), pooling @ fired.neg_().relu_()], 1))
    return torch.cat(pooled).flatten(1).sqrt_()


def _patches(images: Tensor) -> Tensor:
    """As (images, rows, columns, values). Large images are scaled down."""
    sides = min(images.shape[2], MAX_SIDE), min(images.shape[3], MAX_SIDE)
    images = F.adaptive_avg_pool2d(on_solving_device(images.float()), sides).to(images.device)
    return images.unfold(2, PATCH, STRIDE).unfold(3, PATCH, STRIDE).permute(0, 2, 3, 1, 4, 5).flatten(3)


def _cells(side: int) -> Tensor:
    distances = (torch.arange(side) + 0.5) * CELLS / side - (torch.arange(CELLS)[:, None] + 0.5)
    return (-(distances / _CELL_WIDTH).square() / 2).softmax(1)

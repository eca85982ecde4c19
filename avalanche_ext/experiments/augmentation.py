"""Random crops and flips of whole training batches, for any strategy."""

from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from torch import Tensor, nn


def randomly_cropped(images: Tensor, padding: int) -> Tensor:
    """Pads each side with zeros, and cuts each image out again at a place of its own."""
    count, _, height, width = images.shape
    windows = nn.functional.pad(images, [padding] * 4).unfold(2, height, 1).unfold(3, width, 1)
    top, left = torch.randint(2 * padding + 1, (2, count), device=images.device)
    return windows[torch.arange(count, device=images.device), :, top, left]


def randomly_flipped(images: Tensor) -> Tensor:
    return images.where(torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5, images.flip(3))


class Augmentation(SupervisedPlugin):
    def __init__(self, crop_padding: int, flip: bool) -> None:
        super().__init__()
        self.crop_padding, self.flip = crop_padding, flip

    def before_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        images = randomly_flipped(strategy.mb_x) if self.flip else strategy.mb_x
        strategy.mbatch[0] = randomly_cropped(images, self.crop_padding) if self.crop_padding else images

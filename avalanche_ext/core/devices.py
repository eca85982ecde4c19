"""What differs between devices."""

import torch
from torch import Tensor


def uploaded(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, without waiting for a GPU's queue. Nobody may write to `tensor` afterwards."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def on_solving_device(tensor: Tensor) -> Tensor:
    """Apple's MPS lacks float64, most of linear algebra, and pooling to a size that does not divide the input's."""
    return tensor.cpu() if tensor.device.type == "mps" else tensor


def precise(tensor: Tensor) -> Tensor:
    return on_solving_device(tensor).double()

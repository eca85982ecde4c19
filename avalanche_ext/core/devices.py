"""Arithmetic that not every device has."""

from torch import Tensor


def on_solving_device(tensor: Tensor) -> Tensor:
    """Apple's MPS lacks float64 and most of linear algebra."""
    return tensor.cpu() if tensor.device.type == "mps" else tensor


def precise(tensor: Tensor) -> Tensor:
    return on_solving_device(tensor).double()

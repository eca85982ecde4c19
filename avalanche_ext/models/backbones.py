"""Each function returns an `nn.Sequential` whose last layer is the classifier, so `network[:-1]` is the body.

All take the shape of one input, the number of classes, and a factor on every layer's width. The papers' backbones
have no biases before the head.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from avalanche_ext.errors import InputError
from avalanche_ext.models.layers import AveragePool, DroppedMaxPool, ResponseNorm


def mlp(input_shape: Sequence[int], classes: int, width: float = 1) -> nn.Sequential:
    """Two hidden layers of 100."""
    hidden = _scaled(100, width)
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(input_shape), hidden, bias=False),
        nn.ReLU(),
        nn.Linear(hidden, hidden, bias=False),
        nn.ReLU(),
        nn.Linear(hidden, classes),
    )


def alexnet(input_shape: Sequence[int], classes: int, width: float = 1) -> nn.Sequential:
    """The five-layer AlexNet of both papers."""
    layers: list[nn.Module] = []
    channels = input_shape[0]
    for size, kernel, dropped in ((64, 4, 0.2), (128, 3, 0.2), (256, 2, 0.5)):
        convolution = nn.Conv2d(channels, channels := _scaled(size, width), kernel, bias=False)
        layers += [convolution, nn.BatchNorm2d(channels), DroppedMaxPool(dropped)]
    features = _flatten(layers, input_shape)
    for _ in range(2):
        linear = nn.Linear(features, features := _scaled(2048, width), bias=False)
        layers += [linear, nn.BatchNorm1d(features), nn.ReLU(), nn.Dropout(0.5)]
    return _network(layers, features, classes)


def lenet5(input_shape: Sequence[int], classes: int, width: float = 1) -> nn.Sequential:
    """The LeNet-5 that both papers use on CIFAR-100 Superclass."""
    layers: list[nn.Module] = []
    channels = input_shape[0]
    for size in (20, 50):
        convolution = nn.Conv2d(channels, channels := _scaled(size, width), 5, padding=2, bias=False)
        layers += [convolution, nn.ReLU(), ResponseNorm(4, 0.001 / 9), nn.MaxPool2d(3, 2, padding=1)]
    return _with_dense_layers(layers, input_shape, [_scaled(800, width), _scaled(500, width)], classes)


def reduced_resnet18(input_shape: Sequence[int], classes: int, width: float = 1, stride: int = 1) -> nn.Sequential:
    """ResNet-18 with 20 base channels. `stride` is the first convolution's: STIL's code has 2 on MiniImageNet."""
    channels = base = _scaled(20, width)
    layers: list[nn.Module] = [*_normed_convolution(input_shape[0], base, 3, stride), nn.ReLU()]
    for stage in range(4):
        for block_stride in (2 if stage else 1, 1):
            layers.append(ResidualBlock(channels, channels := base * 2**stage, block_stride))
    return _with_dense_layers([*layers, nn.AvgPool2d(2)], input_shape, [], classes)


def tiny_imagenet_net(input_shape: Sequence[int], classes: int, width: float = 1) -> nn.Sequential:
    """OSN's four-convolution network."""
    layers: list[nn.Module] = []
    channels = input_shape[0]
    for _ in range(4):
        layers += [nn.Conv2d(channels, channels := _scaled(160, width), 3, 2, padding=1, bias=False), nn.ReLU()]
    return _with_dense_layers(layers, input_shape, [_scaled(640, width)] * 2, classes)


def convnet(input_shape: Sequence[int], classes: int, width: float = 1) -> nn.Sequential:
    """A small network of our own, for images of any size and tasks of a few hundred samples."""
    layers: list[nn.Module] = []
    channels = input_shape[0]
    for size in (16, 32, 64):
        layers += _normed_convolution(channels, channels := _scaled(size, width), 3, 1)
        layers += [nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
    return _with_dense_layers([*layers, AveragePool(4)], input_shape, [_scaled(128, width)], classes)


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        first, second = _normed_convolution(inputs, outputs, 3, stride), _normed_convolution(outputs, outputs, 3, 1)
        self.path = nn.Sequential(*first, nn.ReLU(), *second)
        self.shortcut = nn.Sequential(*(_normed_convolution(inputs, outputs, 1, 1) if stride > 1 else ()))
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        # Sliced, because on AVX2 torch's strided 1×1 convolution corrupts memory with under 8 channels, stored last.
        return torch.relu(self.path(x) + self.shortcut(x[..., :: self.stride, :: self.stride]))


def _scaled(size: int, width: float) -> int:
    return max(1, round(size * width))


def _normed_convolution(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False), nn.BatchNorm2d(outputs)]


def _flatten(layers: list[nn.Module], input_shape: Sequence[int]) -> int:
    """Append a Flatten, and return how many features it gives."""
    layers.append(nn.Flatten())
    try:
        with torch.no_grad():
            return nn.Sequential(*layers).eval()(torch.zeros(1, *input_shape)).shape[1]
    except (RuntimeError, ValueError):
        raise InputError(f"This backbone cannot take inputs of shape {tuple(input_shape)}. Try mlp.") from None


def _with_dense_layers(
    layers: list[nn.Module], input_shape: Sequence[int], sizes: Sequence[int], classes: int
) -> nn.Sequential:
    features = _flatten(layers, input_shape)
    for size in sizes:
        layers += [nn.Linear(features, features := size, bias=False), nn.ReLU()]
    return _network(layers, features, classes)


def _network(layers: list[nn.Module], features: int, classes: int) -> nn.Sequential:
    network = nn.Sequential(*layers, nn.Linear(features, classes)).train()
    for weight in network.parameters():
        if weight.dim() == 4:  # Pooling and convolution are faster in this layout, on CPUs too.
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    return network

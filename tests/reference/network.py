"""The network that both references train: bias-free layers under ReLUs, and a linear head for each task."""

import torch.nn.functional as F


def forward(weights, head, x):
    """The logits, and each layer's input. A weight of four axes is a convolution."""
    inputs = []
    for weight in weights:
        inputs.append(x)
        x = F.relu(F.conv2d(x, weight) if weight.dim() == 4 else F.linear(x.flatten(1), weight))
    return F.linear(x.flatten(1), *head), inputs


def representation(weight, layer_input):
    """The vectors that the weight multiplies, one in each row: whole inputs, or a convolution's patches."""
    if weight.dim() == 4:
        return F.unfold(layer_input, weight.shape[2:]).transpose(1, 2).flatten(0, 1)
    return layer_input.flatten(1)


def times(weight, matrix):
    """Multiply each output's weights by a square matrix."""
    return (weight.flatten(1) @ matrix).reshape(weight.shape)


def batches(x, y, size, epochs):
    return list(zip(x.split(size), y.split(size), strict=True)) * epochs

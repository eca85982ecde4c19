"""The papers' backbones, as plain torch modules, and a wrapper that gives any of them a head per task."""

from avalanche_ext.models.backbones import alexnet, convnet, lenet5, mlp, reduced_resnet18, tiny_imagenet_net
from avalanche_ext.models.multi_head import MultiHead

__all__ = ["MultiHead", "alexnet", "convnet", "lenet5", "mlp", "reduced_resnet18", "tiny_imagenet_net"]

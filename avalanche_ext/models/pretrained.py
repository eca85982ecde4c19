"""An image model from the Hugging Face Hub as a backbone, with a LoRA adapter and a new head."""

import inspect
import re
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from avalanche_ext.errors import InputError

_QUERIES_AND_VALUES = re.compile(r"(.*\.)?(query|value|q_proj|v_proj|qkv)")


class ImageFeatures(nn.Module):
    """Gives one vector per image: the class token, or the mean over a convolutional network's last positions."""

    def __init__(self, backbone: nn.Module, image_size: int | None, fixed_statistics: bool) -> None:
        super().__init__()
        self.backbone, self.image_size, self.fixed_statistics = backbone, image_size, fixed_statistics
        takes_any_size = "interpolate_pos_encoding" in inspect.signature(backbone.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if takes_any_size else {}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.modules() if self.fixed_statistics else ():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.eval()  # An adapter holds no running statistics.
        return self

    def forward(self, x: Tensor) -> Tensor:
        if self.image_size is not None:
            x = nn.functional.interpolate(x, self.image_size, mode="bilinear", antialias=self.image_size < x.shape[-1])
        outputs = self.backbone(x.expand(-1, 3, -1, -1), **self.options)
        if isinstance(outputs, Tensor):  # timm has pooled them.
            return outputs
        states = outputs.last_hidden_state
        if states.dim() == 4:
            return states.mean((2, 3))
        return states[:, 0] if hasattr(getattr(self.backbone, "embeddings", None), "cls_token") else states.mean(1)


def pretrained_classifier(
    name: str, input_shape: Sequence[int], classes: int, image_size: int | None = None, lora_rank: int = 8
) -> nn.Sequential:
    """`name` is a model on the Hub, or a folder that holds one. With `lora_rank=0`, all its weights are trained."""
    if len(input_shape) != 3 or input_shape[0] not in (1, 3):
        raise InputError(f"{name} takes images with 1 or 3 channels, not inputs of shape {tuple(input_shape)}.")
    try:
        backbone = _backbone(name, image_size or input_shape[-1])
        if lora_rank:
            _add_adapter(backbone, lora_rank)
    except ImportError as error:
        raise InputError(f'{name} needs {error.name}. In a clone, run: pip install ".[pretrained]"') from None
    body = ImageFeatures(backbone, image_size, fixed_statistics=lora_rank > 0)
    with torch.no_grad():
        width = body.eval()(torch.zeros(1, *input_shape)).shape[1]
    return nn.Sequential(body, nn.Linear(width, classes)).train()


def _backbone(name: str, side: int) -> nn.Module:
    try:
        return _from_timm(name.removeprefix("timm/"), side) if name.startswith("timm/") else _from_transformers(name)
    except (OSError, ValueError, RuntimeError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"Cannot load the model {name} ({cause}). Check its name, and the connection.") from None


def _from_timm(name: str, side: int) -> nn.Module:
    import timm

    try:
        return timm.create_model(name, pretrained=True, num_classes=0, img_size=side)
    except TypeError:  # Only a model with position embeddings is told the size.
        return timm.create_model(name, pretrained=True, num_classes=0)


def _from_transformers(name: str) -> nn.Module:
    import transformers

    model: Any = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    if model.main_input_name != "pixel_values":
        raise ValueError("it is no image model; for any other, name a function that builds it")
    return model


def _add_adapter(backbone: Any, rank: int) -> None:
    """On attention's queries and values or, in a network without them, on the spatial convolutions."""
    import peft

    layers = dict(backbone.named_modules())
    attention = [n for n, layer in layers.items() if isinstance(layer, nn.Linear) and _QUERIES_AND_VALUES.fullmatch(n)]
    spatial = [n for n, m in layers.items() if isinstance(m, nn.Conv2d) and m.groups == 1 and m.kernel_size != (1, 1)]
    if not attention and not spatial:
        raise InputError("This model has no layer that we know to adapt. Use --set lora_rank=0, or build it yourself.")
    peft.inject_adapter_in_model(
        peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=attention or spatial), backbone
    )

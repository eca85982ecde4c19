"""An image or text model from the Hugging Face Hub as a backbone, with a LoRA adapter and a new head."""

import inspect
import math
import re
import warnings
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from avalanche_ext.errors import InputError
from avalanche_ext.inspection.capture import watching

_QUERIES_AND_VALUES = re.compile(r"(.*\.)?((query|value|q|v|qkv)(_proj|_lin)?|Wqkv|query_key_value|c_attn)")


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
        if hasattr(self.backbone, "post_layernorm") and outputs.get("pooler_output") is not None:  # as in CLIP
            return outputs.pooler_output
        states = outputs.last_hidden_state
        if states.dim() == 4:
            return states.mean((2, 3))
        return states[:, 0] if hasattr(getattr(self.backbone, "embeddings", None), "cls_token") else states.mean(1)


class TextFeatures(nn.Module):
    """Gives one vector per row of token ids: the mean over its tokens. Negative ids are padding."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone = backbone.get_encoder() if backbone.config.is_encoder_decoder else backbone
        self.norm = nn.LayerNorm(backbone.config.hidden_size, elementwise_affine=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x[:, : max(1, int((x >= 0).sum(1).max()))]  # Columns of padding alone would only cost time.
        states = self.backbone(input_ids=x.clamp(min=0), attention_mask=(x >= 0).long()).last_hidden_state
        weights = (x >= 0)[..., None]
        return self.norm((states * weights).sum(1) / weights.sum(1).clamp(min=1))


def pretrained_classifier(
    name: str, input_shape: Sequence[int] | None, classes: int, image_size: int | None = None, lora_rank: int = 8
) -> nn.Sequential:
    """`name` is a model on the Hub, or a folder that holds one. With `lora_rank=0`, all its weights are trained.

    `input_shape` is that of an image, or None for token ids.
    """
    if input_shape is not None and (len(input_shape) != 3 or input_shape[0] not in (1, 3)):
        raise InputError(f"{name} cannot take inputs of shape {tuple(input_shape)}. Give it images, or texts.")
    if input_shape is None and image_size is not None:
        raise InputError("image_size needs images, and these inputs are texts. Leave it out.")
    try:
        backbone = _backbone(name, None if input_shape is None else image_size or input_shape[-1])
        body = TextFeatures(backbone) if input_shape is None else ImageFeatures(backbone, image_size, lora_rank > 0)
        width, called = _tried(name, body, backbone, input_shape)
        if lora_rank:
            _add_adapter(backbone, lora_rank, called)
    except ImportError as error:
        raise InputError(f'{name} needs {error.name}. In a clone, run: pip install -e ".[pretrained]"') from None
    return nn.Sequential(body, nn.Linear(width, classes)).train()


@torch.no_grad()
def _tried(name: str, body: nn.Module, backbone: nn.Module, shape: Sequence[int] | None) -> tuple[int, set[str]]:
    """The number of features, and the layers that are called. Some models read a layer's weight without calling it."""
    x = torch.zeros(1, 1, dtype=torch.long) if shape is None else torch.arange(math.prod(shape)).sin().view(1, *shape)
    called: set[str] = set()
    with watching(dict(backbone.named_modules()), lambda layer, *_: called.add(layer)):
        features = body.eval()(x)
    if not torch.allclose(features, body(x), rtol=1e-3, atol=1e-3):
        raise InputError(f"{name} gives other features each time, also in evaluation mode. Choose another model.")
    return features.shape[1], called


def _backbone(name: str, side: int | None) -> nn.Module:
    """`side` is that of an image, or None for texts."""
    try:
        if side is not None and name.startswith("timm/"):
            return _from_timm(name.removeprefix("timm/"), side)
        return _from_transformers(name, "text" if side is None else "image")
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"Cannot load the model {name} ({cause}). Check its name, and the connection.") from None


def _from_timm(name: str, side: int) -> nn.Module:
    import timm

    try:
        return timm.create_model(name, pretrained=True, num_classes=0, img_size=side)
    except TypeError:  # Only a model with position embeddings is told the size.
        return timm.create_model(name, pretrained=True, num_classes=0)


def _from_transformers(name: str, kind: str) -> nn.Module:
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # Each run would list the checkpoint's own head as unexpected.
    try:
        model, loading = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing := sorted(key for key in loading["missing_keys"] if not key.startswith("pooler.")):  # No pooler is read.
        warnings.warn(f"{name} lacks {len(missing)} weights, such as {missing[0]}. They start at random.", stacklevel=2)
    if hasattr(model.config, "mask_ratio"):  # A masked autoencoder would go on hiding random patches.
        model.config.mask_ratio = 0.0
    if hasattr(model, "vision_model") and hasattr(model, "text_model"):
        return model.vision_model if kind == "image" else model.text_model
    if model.main_input_name != {"image": "pixel_values", "text": "input_ids"}[kind]:
        raise InputError(f"{name} is no {kind} model, and the benchmark has {kind}s. Choose another model.")
    return model


def _add_adapter(backbone: Any, rank: int, called: set[str]) -> None:
    """On attention's queries and values. Failing those, on a convolutional network's spatial convolutions, and on any
    other's dense layers.
    """
    import peft

    layers = {name: layer for name, layer in backbone.named_modules() if name in called and hasattr(layer, "weight")}
    attention = list(filter(_QUERIES_AND_VALUES.fullmatch, layers))
    spatial = [n for n, m in layers.items() if isinstance(m, nn.Conv2d) and m.groups == 1 and m.kernel_size != (1, 1)]
    dense = [name for name, layer in layers.items() if isinstance(layer, nn.Linear)]
    has_attention = any(_QUERIES_AND_VALUES.fullmatch(name) for name, _ in backbone.named_modules())
    if not (adapted := attention or (dense if has_attention else spatial or dense)):
        raise InputError("This model has no layer that we know to adapt. Use --set lora_rank=0, or build it yourself.")
    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=adapted), backbone)

"""The baseline that trains nothing: an input gets the class whose mean is nearest, in the frozen model's features."""

from typing import Any

import torch
from avalanche import training
from torch import Tensor, nn

from avalanche_ext.errors import InputError
from avalanche_ext.hosts.loop import Loop
from avalanche_ext.inspection.capture import watching
from avalanche_ext.inspection.nests import ABSENT_CLASS


class Prototypes(Loop, training.Naive):
    """Each class's row of the last linear layer becomes the direction of its mean, so nearness is the cosine. This is
    SimpleCIL (Zhou et al., 2023).
    """

    title, search = "Class means", None

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"train_epochs": 1})
        self._sums: dict[str, dict[int, Tensor]] = {}  # by head and class

    @torch.no_grad()
    def training_epoch(self, **kwargs: Any) -> None:
        self.model.eval()
        layers = {name: module for name, module in self.model.named_modules() if isinstance(module, nn.Linear)}
        for batch in self._loader(self.eval_mb_size, False, False, {}):
            self.mbatch = batch
            self._unpack_minibatch()
            head, features = self._last_input(layers)
            sums = self._sums.setdefault(head, {})
            for label in self.mb_y.unique().tolist():
                sums[label] = sums.get(label, 0) + features[self.mb_y == label].float().sum(0)
        for head, sums in self._sums.items():
            layers[head].bias.fill_(ABSENT_CLASS)[list(sums)] = 0
            layers[head].weight.zero_()[list(sums)] = nn.functional.normalize(torch.stack(list(sums.values())))

    def train_dataset_adaptation(self, **kwargs: Any) -> None:
        self.adapted_dataset = self.experience.dataset.eval()  # without augmentation

    def _last_input(self, layers: dict[str, nn.Linear]) -> tuple[str, Tensor]:
        calls: dict[str, tuple[str, Tensor]] = {}
        with watching(layers, lambda name, _, args, __: calls.update(last=(name, args[0]))):
            self.forward()
        if not calls or calls["last"][1].dim() != 2 or layers[calls["last"][0]].bias is None:
            raise InputError("prototypes needs a model that ends in a linear layer with a bias. Give it such a head.")
        return calls["last"]

"""The directions that a layer's inputs take. Both papers find them by an SVD, and then choose some by a rule.

Every tensor here leads with a `groups` axis, which is 1 except in grouped convolutions. Groups of lower rank are
padded with zero columns.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from avalanche_ext.core.devices import precise

# Past this width a layer is described by as many rows, not by a (width, width) matrix.
MAX_DENSE_WIDTH = 1024
# Eigenvalues under this share of the energy are float32 noise, and their vectors arbitrary.
NOISE = 1e-10


class Spectrum(NamedTuple):
    """The SVD of a layer's inputs R, with the strongest direction first."""

    values: Tensor  # squared singular values, (groups, k)
    vectors: Tensor  # (groups, width, k)
    energy: Tensor  # ‖R‖², (groups, 1)
    device: torch.device

    @property
    def energy_from_here_on(self) -> Tensor:
        """For each direction, the energy in it and in all weaker ones."""
        return self.values.flip(-1).cumsum(-1).flip(-1)

    def leading(self, wanted: Tensor) -> Tensor:
        """The first vectors, for which `wanted` (groups, k) is true. Those that hold only noise are left out."""
        kept = wanted & (self.values > NOISE * self.energy)
        count = int(kept.sum(-1).max())
        return self.vectors[..., :count] * kept[:, None, :count]

    def basis(self, wanted: Tensor) -> Tensor:
        """As `leading`, in float32 on the layer's device."""
        return self.leading(wanted).float().contiguous().to(self.device)


class InputGram:
    """RᵀR of the rows R (groups, n, width) that one weight has multiplied."""

    def __init__(self) -> None:
        self._gram: Tensor | None = None
        self._rows: list[Tensor] = []

    def add(self, rows: Tensor) -> "InputGram":
        self.device = rows.device
        if rows.shape[-1] > MAX_DENSE_WIDTH:
            self._rows.append(rows.to(torch.float32, copy=True))
        else:
            gram = precise(rows).mT @ precise(rows)
            self._gram = gram if self._gram is None else self._gram + gram
        return self

    def spectrum(self, outside: Tensor | None = None, most: int | None = None) -> Spectrum:
        """The SVD of R or, given a basis B, of R - R B Bᵀ. Either way, the energy is that of the whole of R.

        With `most`, it has only that many of the strongest directions.
        """
        basis = None if outside is None else precise(outside)
        if self._gram is not None:
            gram, energy = self._gram, self._gram.diagonal(dim1=1, dim2=2).sum(-1)
            if basis is not None:
                gram = _remove(_remove(gram, basis).mT, basis)
            values, vectors = torch.linalg.eigh(gram)
            values, vectors = values.flip(-1)[:, :most].clamp(min=0), vectors.flip(-1)[..., :most]
            return Spectrum(values, vectors, energy[:, None], self.device)
        rows = precise(torch.cat(self._rows, dim=1))
        energy = rows.square().sum((1, 2))
        if basis is not None:
            rows = _remove(rows, basis)
        values, left = torch.linalg.eigh(rows @ rows.mT)
        values = values.flip(-1)[:, :most].clamp(min=0)
        vectors = (rows.mT @ left.flip(-1)[..., :most]).div_(values.sqrt().clamp(min=1e-30)[:, None])
        return Spectrum(values, vectors, energy[:, None], self.device)

    def factor(self) -> Tensor:
        """At most MAX_DENSE_WIDTH rows with this Gram matrix; a wider layer keeps its strongest directions."""
        values, vectors, *_ = self.spectrum(most=MAX_DENSE_WIDTH)
        return vectors.mul_(values.sqrt()[:, None]).mT.float().contiguous().to(self.device)


def _remove(rows: Tensor, basis: Tensor) -> Tensor:
    return rows - rows @ basis @ basis.mT

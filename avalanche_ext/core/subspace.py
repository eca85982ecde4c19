"""The directions that a layer's inputs take. Both papers find them by an SVD, and then choose some by a rule.

Every tensor here leads with a `groups` axis, which is 1 except in grouped convolutions. Groups of lower rank are
padded with zero columns.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from avalanche_ext.core.devices import precise

# Eigenvalues under this share of the energy are float32 noise, and their vectors arbitrary.
NOISE = 1e-12
# A column is outsized at this many times the upper quartile of the columns' variances. Ours stay under 6 on images.
OUTSIZED = 30
# In raw data, it is enough that a column is outsized among the smaller ones, if those are a tenth of all. Only columns
# that change in a quarter of the rows count there: a margin's pixels vary little only because ink is rare there.
MIN_ORDINARY, MIN_CHANGES = 0.1, 0.25
BLOCK = 256  # Rows are widened to float64 this many at a time.


class InputGram:
    """RᵀR of the rows R (groups, n, width) that one weight has multiplied.

    It holds R while that is the smaller, and RᵀR from then on. So it is exact at any width, and its memory is bounded
    however many rows come. `is_raw` says that R is the user's data, whose columns may have different units.
    """

    def __init__(self, is_raw: bool = False) -> None:
        self._is_raw = is_raw
        self._gram: Tensor | None = None
        self._rows: list[Tensor] = []
        self._count = 0
        self._sum: Tensor | float = 0
        self._between_samples: Tensor | float = 0
        self._changes: Tensor | int = 0

    def add(self, rows: Tensor, between_samples: Tensor | float = math.inf) -> "InputGram":
        """Nobody may write to `rows` afterwards. Where a sample has many rows, `between_samples` is the part of their
        variance that does not come from their positions.
        """
        groups, count, width = rows.shape
        self.device, self._count, self._shape = rows.device, self._count + count, (groups, width)
        self._sum += sum(precise(block).sum(1) for block in rows.split(BLOCK, dim=1))
        self._between_samples += between_samples
        if self._is_raw:
            self._changes += (rows[:, 1:] != rows[:, :-1]).sum(1)
        self._rows.append(rows)
        if self._count > width:
            if self._gram is None:
                self._gram = precise(rows[:, :0]).new_zeros(groups, width, width)
            for block in self._blocks():
                self._gram.baddbmm_(block.mT, block)
            self._rows = []
        return self

    def scale(self, factor: Tensor) -> None:
        """Multiplies the energy of each group by `factor` (groups, 1)."""
        root = factor.sqrt()
        self._rows = [rows * root[..., None].to(rows.device, torch.float32) for rows in self._rows]
        self._gram = None if self._gram is None else self._gram.mul_(factor[..., None])
        self._sum, self._between_samples = self._sum * root, self._between_samples * factor

    @property
    def nbytes(self) -> int:
        return sum(rows.nbytes for rows in self._rows) if self._gram is None else self._gram.nbytes

    @property
    def energy(self) -> Tensor:
        """‖R‖², as (groups, 1)."""
        return self._column_energies().sum(-1, keepdim=True)

    @property
    def variance(self) -> Tensor:
        """The energy by which samples differ, as (groups, 1). An offset adds none, nor its edges against padding. Nor
        does an outsized column, such as an income beside shares, which would leave all the others unprotected.
        """
        energies = self._column_energies()
        variances = energies - torch.as_tensor(self._sum).square() / self._count
        varying = variances.where(variances > NOISE * energies, torch.nan)
        usual = varying.nanquantile(0.75, dim=-1, keepdim=True, interpolation="lower")
        is_outsized = variances > OUTSIZED * usual
        if self._is_raw:
            is_dense = torch.as_tensor(self._changes).to(energies.device) >= MIN_CHANGES * self._count
            is_outsized |= variances >= _above_gap(varying.where(is_dense, torch.nan))
        ordinary = variances.masked_fill(is_outsized, 0).sum(-1, keepdim=True)
        energy = energies.sum(-1, keepdim=True)
        return ordinary.minimum(torch.as_tensor(self._between_samples).to(energy)).maximum(NOISE * energy)

    def basis(self, unprotected: Tensor, outside: Tensor | None = None) -> Tensor:
        """The fewest directions that leave at most the energy `unprotected` (groups, 1) of R outside of themselves
        and of the basis `outside`.
        """
        return self._leading(lambda values: values.flip(-1).cumsum(-1).flip(-1) > precise(unprotected), outside)[1]

    def empty_basis(self) -> Tensor:
        return torch.zeros(*self._shape, 0, device=self.device)

    def energy_along(self, basis: Tensor) -> Tensor:
        """‖R b‖² for each direction b of `basis`, as (groups, k)."""
        directions = precise(basis)
        if self._gram is not None:
            energies = (directions * (self._gram @ directions)).sum(1).clamp(min=0)
        else:
            energies = torch.stack([(block @ directions).square().sum(1) for block in self._blocks()]).sum(0)
        return energies.to(basis.dtype).to(basis.device)

    def strongest(self, count: int) -> Tensor:
        """The top eigenvectors (groups, width, r). There are fewer than `count` if the inputs span fewer."""
        return self._leading(lambda values: values[:, :count] > 0)[1]

    def factor(self) -> Tensor:
        """At most `width` rows that have this Gram matrix. R would do too, but these are stored, and R is samples."""
        values, vectors = self._leading(lambda values: values > 0)
        return vectors.mul_(values.sqrt().to(vectors)[:, None]).mT.contiguous()

    def _leading(self, wanted: Callable[[Tensor], Tensor], outside: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The squared singular values and the vectors of R or, given a basis B, of R - R B Bᵀ, the strongest first.

        `wanted` says from all the values which of the first ones to return. The vectors are in float32.
        """
        known = None if outside is None or not outside.numel() else precise(outside)
        if self._gram is None:
            rows = _remove(precise(torch.cat(self._rows, dim=1)), known)
            gram = rows @ rows.mT
        else:
            gram = _remove(_remove(self._gram, known).mT, known)
        values, vectors = torch.linalg.eigh(gram)
        del gram
        values = values.flip(-1).clamp(min=0)
        kept = wanted(values)
        kept = kept & (values > NOISE * self.energy)[:, : kept.shape[1]]
        count = int(kept.sum(-1).max())
        values, vectors = values[:, :count], vectors[..., vectors.shape[-1] - count :].flip(-1) * kept[:, None, :count]
        if self._gram is None:
            vectors = rows.mT @ vectors.div_(values.sqrt().clamp(min=1e-30)[:, None])
        return values, vectors.float().contiguous().to(self.device)

    def _column_energies(self) -> Tensor:
        if self._gram is not None:
            return self._gram.diagonal(dim1=1, dim2=2)
        return torch.stack([block.square().sum(1) for block in self._blocks()]).sum(0)

    def _blocks(self) -> Iterator[Tensor]:
        return (precise(block) for rows in self._rows for block in rows.split(BLOCK, dim=1))


def _above_gap(variances: Tensor) -> Tensor:
    """The least variance that is outsized among the smaller ones alone, or infinity. Many large columns would
    otherwise hide each other. NaNs are left out.
    """
    ascending = variances.sort(-1).values
    smaller = torch.arange(ascending.shape[-1], device=ascending.device)
    usual = ascending[..., (smaller - 1).clamp(min=0) * 3 // 4]
    are_enough = smaller >= MIN_ORDINARY * ascending.isfinite().sum(-1, keepdim=True)
    return ascending.where(are_enough & (ascending > OUTSIZED * usual), torch.inf).amin(-1, keepdim=True)


def _remove(rows: Tensor, basis: Tensor | None) -> Tensor:
    """R - R B Bᵀ. B is orthonormal only to float32, so a single pass would leave a trace of a large mean."""
    if basis is None:
        return rows
    inside = rows @ basis
    return rows.baddbmm(inside.baddbmm(inside, basis.mT @ basis, beta=2, alpha=-1), basis.mT, alpha=-1)

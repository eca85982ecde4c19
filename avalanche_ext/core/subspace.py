"""Bases of layer inputs. Every tensor here leads with a `groups` axis, which is 1 except in grouped convolutions.

Groups of lower rank are padded with zero columns.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from avalanche_ext.core.devices import precise

# Past this width a layer is described by as many rows, not by a (width, width) matrix.
MAX_DENSE_WIDTH = 1024
# Packing a smaller basis saves no time, and packing a larger one costs two copies of it.
MIN_PACKED, MAX_PACKED = 50_000, 2**21
# Eigenvalues under this share of the energy are float32 noise, and their vectors arbitrary.
NOISE = 1e-10
# A direction opens if its squared cosines with the nearest tasks' subspaces sum to more than this.
MIN_OVERLAP = 0.01


class InputGram:
    """RᵀR of the rows R (groups, n, width) that one weight has multiplied."""

    def __init__(self) -> None:
        self._gram: Tensor | None = None
        self._rows: list[Tensor] = []

    def add(self, rows: Tensor) -> None:
        self.device = rows.device
        if rows.shape[-1] > MAX_DENSE_WIDTH:
            self._rows.append(rows.to(torch.float32, copy=True))
        else:
            gram = precise(rows).mT @ precise(rows)
            self._gram = gram if self._gram is None else self._gram + gram

    def spectrum(self, outside: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Squared singular values (groups, k), descending, their vectors (groups, width, k), and ‖R‖² (groups,).

        This is the SVD of STIL's Eq. 17. With a basis `outside` it is that of Eq. 19's residual; ‖R‖² stays whole.
        """
        basis = None if outside is None else precise(outside)
        if self._gram is not None:
            gram = self._gram
            if basis is not None:
                gram = _remove(_remove(gram, basis).mT, basis)
            values, vectors = torch.linalg.eigh(gram)
            return values.flip(-1).clamp(min=0), vectors.flip(-1), self._gram.diagonal(dim1=1, dim2=2).sum(-1)
        rows = precise(torch.cat(self._rows, dim=1))
        energy = rows.square().sum((1, 2))
        if basis is not None:
            rows = _remove(rows, basis)
        values, left = torch.linalg.eigh(rows @ rows.mT)
        values = values.flip(-1).clamp(min=0)
        return values, rows.mT @ left.flip(-1) / values.sqrt().clamp(min=1e-30)[:, None], energy

    def factor(self) -> Tensor:
        """At most MAX_DENSE_WIDTH rows with this Gram matrix; a wider layer keeps its strongest directions."""
        values, vectors, _ = self.spectrum()
        return (vectors * values.sqrt()[:, None]).mT[:, :MAX_DENSE_WIDTH].float().contiguous().to(self.device)


def new_basis(gram: InputGram, energy_share: float, basis: Tensor | None = None) -> Tensor:
    """The fewest directions (groups, width, k) that, with `basis`, hold `energy_share` of the inputs' energy.

    STIL's Eq. 18 and 20. Without `basis`, its complement is OSN's null space (Eq. 10-12).
    """
    values, vectors, energy = gram.spectrum(basis)
    still_outside = values.flip(-1).cumsum(-1).flip(-1)
    keep = (still_outside > (1 - energy_share) * energy[:, None]) & (values > NOISE * energy[:, None])
    return (vectors * keep[:, None])[..., : int(keep.sum(-1).max())].float().contiguous().to(gram.device)


def split_basis(basis: Tensor, subspaces: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Orthonormal bases of the part of `basis` that `subspaces` reach, and of the rest."""
    if not subspaces or not basis.shape[-1]:
        return basis[..., :0], basis
    reach = precise(basis).mT @ precise(torch.cat(list(subspaces), dim=-1))
    overlaps, vectors = torch.linalg.eigh(reach @ reach.mT)
    vectors, reached = precise(basis) @ vectors, overlaps > MIN_OVERLAP
    inside = (vectors * reached[:, None])[..., basis.shape[-1] - int(reached.sum(-1).max()) :]
    rest = (vectors * ~reached[:, None])[..., : int((~reached).sum(-1).max())]
    return inside.to(basis.dtype).to(basis.device), rest.to(basis.dtype).to(basis.device)


def component(weight: Tensor, basis: Tensor) -> Tensor:
    """The part of a weight whose rows lie in `basis`."""
    rows = weight.reshape(len(basis), -1, basis.shape[1]).to(basis.dtype)
    return (rows @ basis @ basis.mT).reshape(weight.shape).to(weight.dtype)


def fullness(basis: Tensor) -> float:
    """The share of a layer's input directions that `basis` spans."""
    return min(1.0, round(float(basis.square().sum())) / (basis.shape[0] * basis.shape[1]))


class NullSpace:
    """Removes the component in `basis` (groups, width, k), through the smaller of it and its complement."""

    def __init__(self, basis: Tensor, transposed: bool = False) -> None:
        self.transposed = transposed
        self.groups, self.width, rank = basis.shape
        self._is_complement = 2 * rank > self.width and self.width <= MAX_DENSE_WIDTH
        vectors = _complement(precise(basis)).to(basis.dtype).to(basis.device) if self._is_complement else basis
        self._lead = () if self.groups == 1 else (self.groups,)
        self.vectors, self._dtype = vectors.shape[-1], vectors.dtype
        is_small = self.groups == 1 and not transposed and vectors.numel() < MIN_PACKED
        self._small = (vectors[0].contiguous(), vectors[0].T.contiguous()) if is_small else None
        self._into, self._back = _multiplier(vectors), _multiplier(vectors.mT)

    def project(self, matrix: Tensor) -> Tensor:
        """A weight-shaped tensor, or input rows (n, width), with every row moved into the null space."""
        matrix = self.oriented(matrix)
        rows = matrix.reshape(*self._lead, -1, self.width).to(self._dtype)
        inside = self._back(self._into(rows))
        return self.oriented((inside if self._is_complement else rows - inside).reshape(matrix.shape).to(matrix.dtype))

    def oriented(self, weight: Tensor) -> Tensor:
        """With a row per output, or back."""
        return weight.T if self.transposed else weight

    def project_in_place(self, matrix: Tensor) -> None:
        if self._small is None or matrix.dim() != 2 or matrix.dtype != self._dtype:
            matrix.copy_(self.project(matrix))
        elif self._is_complement:
            torch.mm(matrix @ self._small[0], self._small[1], out=matrix)
        else:
            matrix.addmm_(matrix @ self._small[0], self._small[1], alpha=-1)


def _complement(basis: Tensor) -> Tensor:
    groups, width, rank = basis.shape
    if groups == 1:  # No column is padding, so the far quicker QR will do.
        return torch.linalg.qr(basis, "complete").Q[..., rank:]
    identity = torch.eye(width, dtype=torch.float64, device=basis.device)
    values, vectors = torch.linalg.eigh(identity - basis @ basis.mT)
    free = values > 0.5
    return (vectors * free[:, None])[..., width - int(free.sum(-1).max()) :]


def _multiplier(matrix: Tensor) -> Callable[[Tensor], Tensor]:
    """`rows @ matrix`. A CPU's BLAS repacks the matrix at every call, which oneDNN can do once for the task."""
    if len(matrix) > 1:
        return lambda rows: rows @ matrix
    can_pack = all(hasattr(torch.ops.mkldnn, private) for private in ("_reorder_linear_weight", "_linear_pointwise"))
    if not (matrix.is_cpu and MIN_PACKED <= matrix.numel() <= MAX_PACKED and can_pack):
        plain = matrix[0].contiguous() if matrix.numel() < MIN_PACKED else matrix[0]
        return lambda rows: rows @ plain
    return _PackedMultiplier(matrix[0].T.contiguous())


class _PackedMultiplier:
    def __init__(self, weight: Tensor) -> None:
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, 64)

    def __reduce__(self) -> tuple[Any, ...]:
        return _PackedMultiplier, (self._packed.to_dense(),)  # A packed tensor cannot be pickled.

    def __call__(self, rows: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), self._packed, None, "none", [], "")


def _remove(rows: Tensor, basis: Tensor) -> Tensor:
    return rows - rows @ basis @ basis.mT

"""Computes W - W B Bᵀ, the projection that both papers use. All else here only makes that product faster.

It multiplies by the smaller of B and its complement, and lets oneDNN pack a large basis once for the whole task.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from avalanche_ext.core.devices import precise

# Packing a smaller basis saves no time, and packing a larger one costs two copies of it.
MIN_PACKED, MAX_PACKED = 50_000, 2**21


class NullSpace:
    """The null space of `basis` (groups, width, k). A `transposed` weight has a column per output, not a row.

    Along further, `damped` directions, `project` removes only the share `damping`.
    """

    def __init__(
        self, basis: Tensor, transposed: bool = False, damped: Tensor | None = None, damping: Tensor | float = 1
    ) -> None:
        self.transposed = transposed
        self.groups, self.width, rank = basis.shape
        damped = basis[..., :0] if damped is None else damped
        shares = torch.as_tensor(damping).to(basis).expand_as(damped[:, 0])[:, None]
        kept = (damped * (1 - shares).sqrt())[..., (shares < 1).any(0)[0]]
        self._is_complement = 2 * (rank + damped.shape[-1]) > self.width + kept.shape[-1]
        vectors = torch.cat([basis, damped * shares.sqrt()], dim=-1) if damped.numel() else basis
        if self._is_complement:
            free = _complement(precise(torch.cat([basis, damped], dim=-1)))
            vectors = torch.cat([free.to(basis.dtype).to(basis.device), kept], dim=-1)
        self._lead = () if self.groups == 1 else (self.groups,)
        self.vectors, self._dtype = vectors.shape[-1], vectors.dtype
        self._into, self._back = multiplier(vectors), multiplier(vectors.mT)

    def project(self, matrix: Tensor) -> Tensor:
        """A weight-shaped tensor, or input rows (n, width), with every row moved into the null space."""
        matrix = self.oriented(matrix)
        rows = matrix.reshape(*self._lead, -1, self.width).to(self._dtype)
        inside = self._back(self._into(rows))
        return self.oriented((inside if self._is_complement else rows - inside).reshape(matrix.shape).to(matrix.dtype))

    def oriented(self, weight: Tensor) -> Tensor:
        """Turns a weight so that it has a row per output, or turns it back."""
        return weight.T if self.transposed else weight


def _complement(basis: Tensor) -> Tensor:
    groups, width, rank = basis.shape
    if groups == 1:  # No column is padding, so the far quicker QR will do.
        last_columns = basis.new_zeros(1, width, width - rank)
        last_columns[0, rank:].fill_diagonal_(1)
        return torch.ormqr(*torch.geqrf(basis), last_columns)
    identity = torch.eye(width, dtype=torch.float64, device=basis.device)
    values, vectors = torch.linalg.eigh(identity - basis @ basis.mT)
    free = values > 0.5
    return (vectors * free[:, None])[..., width - int(free.sum(-1).max()) :]


def multiplier(matrix: Tensor) -> Callable[[Tensor], Tensor]:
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

"""The fast projection against the plain product."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from avalanche_ext.core.null_space import NullSpace
from tests.helpers import orthonormal, seeds


@given(seeds, st.integers(0, 10), st.integers(1, 3))
def test_null_space_is_the_projector_whichever_form_it_keeps(seed, rank, groups):
    torch.manual_seed(seed)
    bases = torch.stack([orthonormal(10, rank) for _ in range(groups)])
    bases[1:2, :, rank // 2 :] = 0  # a group of lower rank
    step = torch.randn(groups * 4, 10)
    expected = torch.cat([part @ (torch.eye(10) - b @ b.T) for part, b in zip(step.split(4), bases, strict=True)])
    torch.testing.assert_close(NullSpace(bases).project(step), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("rank", [200, 500])
def test_null_space_of_a_large_layer(rank):
    basis, step = orthonormal(700, rank), torch.randn(9, 700)
    torch.testing.assert_close(NullSpace(basis[None]).project(step), step - step @ basis @ basis.T, atol=1e-4, rtol=0)

import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from avalanche_ext.core import codec, rounding
from avalanche_ext.errors import StateFileError
from avalanche_ext.store.masks import Masks


@given(st.binary(max_size=2000))
def test_symbols_round_trip(raw):
    symbols = torch.tensor(list(raw), dtype=torch.uint8)
    assert torch.equal(codec.decode(codec.encode(symbols), len(raw)), symbols)


@given(st.integers(0, 999), st.integers(1, 8), st.lists(st.integers(1, 7), min_size=1, max_size=4), st.floats(0, 1))
def test_masks_round_trip(seed, tasks, shape, density):
    masks = list(torch.rand(tasks, *shape, generator=torch.Generator().manual_seed(seed)) < density)
    decoded = codec.decode_masks(codec.encode_masks(masks), tasks, shape, range(tasks))
    assert torch.equal(torch.stack(decoded), torch.stack(masks))


def test_sparse_masks_code_near_their_entropy():
    masks = list(torch.rand(8, 20_000) < 0.1)
    assert len(codec.encode_masks(masks)) < 0.49 * 20_000  # The entropy is 0.469 bits per bit.


@pytest.mark.parametrize("damage", [lambda coded: coded[:-3], lambda coded: b"\xff" + coded, lambda coded: b""])
def test_a_damaged_block_is_refused(damage):
    with pytest.raises(StateFileError, match="coded block"):
        codec.decode(damage(codec.encode(torch.arange(200, dtype=torch.uint8))), 200)


def test_an_oversized_block_is_refused_without_being_inflated():
    coded = codec.encode(torch.zeros(20_000_000, dtype=torch.uint8))
    tracemalloc.start()
    with pytest.raises(StateFileError, match="100 values"):
        codec.decode(coded, 100)
    assert tracemalloc.get_traced_memory()[1] < 1_000_000
    tracemalloc.stop()


@given(st.integers(0, 999), st.floats(0.2, 6), st.sampled_from([1e-6, 1, 1e4]))
def test_changes_fit_their_budget_and_round_to_the_nearest_level(seed, bits, scale):
    torch.manual_seed(seed)
    changes = {"large": scale * torch.randn(100, 200), "small": scale * torch.randn(10, 30), "none": torch.zeros(5, 5)}
    budget = int(20_300 * bits / 8)
    packed = rounding.pack_within(changes, rounding.choose_steps(changes, budget), budget)
    assert 0.6 * budget < sum(map(len, packed.values())) <= budget
    assert packed.pop("none") == b""
    for name, block in packed.items():
        error = rounding.unpack(block, changes[name].shape) - changes[name]
        assert error.abs().max() <= (0.501 + max(rounding.SHRINKS)) * rounding.STEP.unpack_from(block)[0]


@given(st.integers(0, 999), st.lists(st.integers(0, 11), min_size=1, max_size=14))
def test_the_union_of_masks_follows_new_returning_and_forgotten_tasks(seed, visits):
    masks, own, draws = Masks(), {}, torch.Generator().manual_seed(seed)
    for task in visits:
        own[task] = torch.rand(5, 9, generator=draws) < 0.1
        masks = masks.with_task(task, {"w": own[task]})
        others = torch.stack([mask & (other != task) for other, mask in own.items()]).any(0)
        assert torch.equal(masks.union("w", except_of=task), others)
        assert torch.equal(masks.union("w"), others | own[task])
        masks.union("w").fill_(True)  # A part may write to what it is given.
        assert len(own) == 1 or torch.equal(masks.without(task).union("w"), others)

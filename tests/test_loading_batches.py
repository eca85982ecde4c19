"""Whole-batch fetching gives exactly the samples that Avalanche gives."""

import struct

import pytest
import torch
from avalanche.benchmarks import PermutedMNIST, nc_benchmark
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.benchmarks.utils.transform_groups import TransformGroups
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Subset, TensorDataset, default_collate
from torchvision import transforms

from avalanche_ext import OSN
from avalanche_ext.training import batches
from tests.helpers import blob_stream, blobs, dataset, same_predictions, trained


def assert_fetched_whole(data):
    indices = torch.randperm(len(data))
    expected = default_collate([data[index] for index in indices.tolist()])
    torch.testing.assert_close(batches.batch_fetcher(data)(indices), list(expected), atol=0, rtol=0)


@given(
    st.lists(st.sampled_from(["subset", "concat", "twice", "normalise", "freeze", "eval"]), max_size=5),
    st.integers(0, 99),
)
def test_any_tree_of_subsets_concatenations_and_known_transforms(steps, seed):
    torch.manual_seed(seed)
    data = dataset(*blobs(0, 9, (1, 2, 2)), 0)
    for index, step in enumerate(steps):
        groups = TransformGroups({"train": transforms.Normalize(1, 2), "eval": transforms.Normalize(3, 4)})
        data = {
            "subset": lambda d: d.subset(torch.randint(len(d), (7,)).tolist()),
            "concat": lambda d, index=index: d.train().concat(dataset(*blobs(index, 5, (1, 2, 2)), index)),
            "twice": lambda d: d.concat(d),
            "normalise": lambda d, groups=groups: AvalancheDataset([d], transform_groups=groups),
            "freeze": lambda d: AvalancheDataset([d], frozen_transform_groups={"train": transforms.Normalize(5, 6)}),
            "eval": lambda d: d.eval(),
        }[step](data)
    assert_fetched_whole(data)


def write_idx(folder, count=40, classes=10, names=("train", "t10k")):
    """MNIST's files, as torchvision keeps them."""
    folder.mkdir(parents=True)
    for prefix in names:
        images = torch.randint(256, (count, 28, 28), dtype=torch.uint8).numpy().tobytes()
        (folder / f"{prefix}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, count, 28, 28) + images)
        (folder / f"{prefix}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, count) + bytes(i % classes for i in range(count))
        )


def test_avalanches_classic_benchmarks(tmp_path):
    write_idx(tmp_path / "MNIST" / "raw")
    data = TensorDataset(*blobs(0, 60, classes=6))
    assert_fetched_whole(AvalancheDataset([Subset(data, range(5, 55))]))
    split = nc_benchmark(data, data, 3, True, class_ids_from_zero_in_each_exp=True)
    for benchmark in (split, PermutedMNIST(2, return_task_id=True, dataset_root=tmp_path)):
        for experience in (*benchmark.train_stream, *benchmark.test_stream):
            assert_fetched_whole(experience.dataset)


def test_random_augmentation_stays_random():
    x, y = blobs(0, 50, (1, 4, 4))
    data = AvalancheDataset(
        [TensorDataset(x, y)], transform_groups={"train": transforms.RandomHorizontalFlip(), "eval": None}
    )
    assert batches.batch_fetcher(data.train()) is None
    loader = batches.make_loader(data.train(), 50, shuffle=False, drop_last=False)
    assert not torch.equal(next(iter(loader))[0], next(iter(loader))[0])
    assert_fetched_whole(data.eval())


def test_a_subclass_or_a_collate_function_is_never_bypassed():
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[0][index], self.tensors[1][index]

    assert batches.batch_fetcher(AvalancheDataset([Doubled(*blobs(0))])) is None
    assert (
        batches.batch_fetcher(AvalancheDataset([TensorDataset(*blobs(0))], collate_fn=lambda b: default_collate(b)))
        is None
    )


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [4, 4, 2]), (True, [4, 4])])
def test_batch_sizes(drop_last, sizes):
    loader = batches.make_loader(dataset(*blobs(0, 10)), 4, shuffle=True, drop_last=drop_last)
    assert ([len(batch[0]) for batch in loader], len(loader)) == (sizes, len(sizes))


def test_both_paths_train_the_same_model(monkeypatch):
    fast = trained(OSN, blob_stream())
    monkeypatch.setattr(batches, "batch_fetcher", lambda _: None)
    assert same_predictions(fast, trained(OSN, blob_stream()), range(3))

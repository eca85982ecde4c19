"""Whole-batch fetching gives exactly the samples that Avalanche gives."""

import pickle

import pytest
import torch
from avalanche.benchmarks import PermutedMNIST, SplitFMNIST, SplitMNIST, nc_benchmark
from avalanche.benchmarks.utils import (
    AvalancheDataset,
    DataAttribute,
    as_classification_dataset,
    make_avalanche_dataset,
)
from avalanche.benchmarks.utils.classification_dataset import _make_taskaware_tensor_classification_dataset
from avalanche.benchmarks.utils.transform_groups import TransformGroups
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Subset, TensorDataset, default_collate, get_worker_info
from torchvision import datasets, transforms

from avalanche_ext import OSN
from avalanche_ext.datasets import batches
from avalanche_ext.hosts import loaders
from avalanche_ext.streams import from_folder, image_cache, image_files
from avalanche_ext.streams.tasks import Images
from tests.helpers import blob_stream, blobs, dataset, same_predictions, trained
from tests.helpers.data_files import write_idx, write_images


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


def test_avalanches_classic_benchmarks(tmp_path):
    write_idx(tmp_path / "MNIST" / "raw")
    data = TensorDataset(*blobs(0, 60, classes=6))
    assert_fetched_whole(AvalancheDataset([Subset(data, range(5, 55))]))
    split = nc_benchmark(data, data, 3, True, class_ids_from_zero_in_each_exp=True)
    write_idx(tmp_path / "FashionMNIST" / "raw")
    x, y = data.tensors
    assert_fetched_whole(_make_taskaware_tensor_classification_dataset(x, y.int(), task_labels=3))
    assert_fetched_whole(make_avalanche_dataset(data, data_attributes=[DataAttribute(y, "z", use_in_getitem=True)]))
    cifar = object.__new__(datasets.CIFAR100)
    vars(cifar).update(data=torch.randint(256, (9, 32, 32, 3)).byte().numpy(), targets=list(range(9)))
    cifar.transform, cifar.target_transform = transforms.ToTensor(), None
    assert_fetched_whole(as_classification_dataset(cifar))
    for benchmark in (split, *(make(2, dataset_root=tmp_path) for make in (PermutedMNIST, SplitMNIST, SplitFMNIST))):
        for experience in (*benchmark.train_stream, *benchmark.test_stream):
            assert_fetched_whole(experience.dataset)


def test_random_augmentation_stays_random():
    x, y = blobs(0, 50, (1, 4, 4))
    data = AvalancheDataset(
        [TensorDataset(x, y)], transform_groups={"train": transforms.RandomHorizontalFlip(), "eval": None}
    )
    assert batches.batch_fetcher(data.train()) is None
    loader = loaders.make_loader(data.train(), 50, shuffle=False, drop_last=False)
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
    loader = loaders.make_loader(dataset(*blobs(0, 10)), 4, shuffle=True, drop_last=drop_last)
    assert ([len(batch[0]) for batch in loader], len(loader)) == (sizes, len(sizes))


def test_both_paths_train_the_same_model(monkeypatch):
    fast = trained(OSN, blob_stream())
    assert "in whole batches" in fast.summary()
    for module in (batches, loaders):
        monkeypatch.setattr(module, "batch_fetcher", lambda _: None)
    assert same_predictions(fast, slow := trained(OSN, blob_stream()), range(3))
    assert "sample by sample" in slow.summary()


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_fetch_the_same_batches(persistent, monkeypatch):
    class Watched(Images):
        def fetch(self, indices):
            x, y = super().fetch(indices)
            return [x, y + 100 * (get_worker_info() is not None)]

    def two_epochs(**options):
        torch.manual_seed(0)
        loader = loaders.make_loader(AvalancheDataset([Watched(*blobs(0))]), 10, True, False, **options)
        return [torch.cat(column) for column in zip(*loader, *loader, strict=True)]

    (x, y), (plain_x, plain_y) = two_epochs(num_workers=1, persistent_workers=persistent), two_epochs()
    assert torch.equal(x, plain_x) and torch.equal(y, plain_y + 100)


def test_the_image_cache_follows_the_task_and_keeps_what_workers_decoded(tmp_path, monkeypatch):
    write_images(tmp_path, list("abcd"))
    first, second = (e.dataset for e in from_folder(tmp_path, 2, image_size=8).train_stream)
    monkeypatch.setattr(image_cache, "MAX_BYTES", len(second) * 3 * 8 * 8)
    list(loaders.make_loader(first, 4, False, False))
    decoded = list(loaders.make_loader(second, 4, False, False, num_workers=1))
    monkeypatch.setattr(image_files, "read_image", None)
    torch.testing.assert_close(list(loaders.make_loader(second, 4, False, False)), decoded)
    monkeypatch.undo()
    assert torch.equal(pickle.loads(pickle.dumps(second))[0][0], decoded[0][0][0])

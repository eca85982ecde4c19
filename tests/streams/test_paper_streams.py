"""The papers' streams and backbones, on small generated files in the real formats."""

import json
import os
import shutil
import subprocess
import sys
import urllib.error

import numpy as np
import pytest
import scipy.io
import torch
import torchvision
from avalanche.benchmarks.datasets.dataset_utils import AVALANCHE_CONFIG
from PIL import Image

from avalanche_ext import models, streams
from avalanche_ext.errors import InputError
from avalanche_ext.models.layers import DroppedMaxPool, ResponseNorm, _survivors, use_batch_statistics
from avalanche_ext.streams.papers import SUPERCLASSES
from tests.helpers import data_of
from tests.helpers.data_files import save_archive, write_idx

pytestmark = pytest.mark.filterwarnings("ignore:.*not comparable with published")


def save_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.randint(256, size=(8, 8, 3), dtype=np.uint8)).save(path)


def save_leaf(folder, sample):
    for split in ("train", "test"):
        (folder / split).mkdir(parents=True)
        for part in range(2):
            users = {f"u{part}_{i}": {"x": [sample] * 2, "y": [0, 1]} for i in range(18)}
            content = {"users": list(users), "num_samples": [2] * 18, "user_data": users}
            (folder / split / f"all_data_{part}.json").write_text(json.dumps(content))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_idx(root / "MNIST/raw")
    write_idx(root / "FashionMNIST/raw")
    write_idx(root / "EMNIST/raw", count=94, classes=47, names=("emnist-balanced-train", "emnist-balanced-test"))
    save_archive(root / "cifar100.npz", 100, (32, 32, 3))
    save_archive(root / "cifar10.npz", 10, (32, 32, 3))
    save_archive(root / "femnist10.npz", 60, (28, 28), task_train=np.arange(120) % 10, task_test=np.arange(60) % 10)
    for split in ("train", "test"):
        scipy.io.savemat(
            root / f"{split}_32x32.mat", {"X": np.zeros((32, 32, 3, 10), np.uint8), "y": np.arange(1, 11)[:, None]}
        )
    for name, classes in (("notMNIST_small", 10), ("mini-imagenet", 100)):
        for index in range(2 * classes):
            save_image(root / name / f"c{index // 2}" / f"{index}.png")
    (root / "notMNIST_small/c0/empty.png").touch()
    tiny = root / "tiny-imagenet-200"
    for index in range(200):
        save_image(tiny / f"train/n{index}/images/n{index}_0.JPEG")
        save_image(tiny / f"val/images/val_{index}.JPEG")
        (tiny / f"train/n{index}/n{index}_boxes.txt").write_text("")
    (tiny / "val/val_annotations.txt").write_text("".join(f"val_{i}.JPEG\tn{i}\t0\t0\t7\t7\n" for i in range(200)))
    save_leaf(root / "femnist", [1.0] * 783 + [0.0])
    save_leaf(root / "celeba", "000001.jpg")
    save_image(root / "celeba/raw/img_align_celeba/000001.jpg")
    return root


@pytest.mark.parametrize(
    ("make", "options", "tasks", "shape", "most_classes"),
    [
        (streams.pmnist, {}, 10, (1, 28, 28), 10),
        (streams.cifar100, {}, 10, (3, 32, 32), 10),
        (streams.cifar100, {"classes_per_task": 2}, 50, (3, 32, 32), 2),
        (streams.cifar100_superclass, {}, 20, (3, 32, 32), 5),
        (streams.five_datasets, {}, 5, (3, 32, 32), 10),
        (streams.mini_imagenet, {}, 20, (3, 84, 84), 5),
        (streams.tiny_imagenet, {}, 40, (3, 64, 64), 5),
        (streams.femnist, {"tasks": 35}, 35, (1, 28, 28), 2),
        (streams.fceleba, {"tasks": 20}, 20, (3, 32, 32), 2),
        (streams.femnist10, {}, 10, (1, 28, 28), 6),
        (streams.emnist_femnist, {}, 20, (1, 28, 28), 5),
        (streams.cifar100_fceleba, {}, 20, (3, 32, 32), 10),
    ],
)
def test_streams_have_their_tasks(data, monkeypatch, make, options, tasks, shape, most_classes):
    monkeypatch.setattr(torchvision.datasets.SVHN, "_check_integrity", lambda _: True)  # an MD5 of the real file
    benchmark = make(data, **options)
    for stream in (benchmark.train_stream, benchmark.test_stream):
        assert [experience.task_label for experience in stream] == list(range(tasks))
        assert {data_of(experience)[0].shape[1:] for experience in stream} == {shape}
        assert max(len(experience.classes_in_this_experience) for experience in stream) == most_classes


def test_class_splits_are_disjoint_seeded_and_labelled_alike_in_both_parts(data):
    def original_classes(benchmark):
        for task in benchmark.parts:
            train, test = ({(int(x[0, 0, 0]), int(y)) for x, y in zip(p.x, p.y, strict=True)} for p in task[:2])
            assert train == test
        return [task.test.x[:, 0, 0, 0].tolist() for task in benchmark.parts]

    first = original_classes(streams.cifar100(data, seed=0))
    assert sorted(sum(first, [])) == list(range(100))
    assert first == original_classes(streams.cifar100(data, seed=0)) != original_classes(streams.cifar100(data, seed=1))
    superclass = SUPERCLASSES.split()
    assert all(len({superclass[c] for c in task}) == 1 for task in original_classes(streams.cifar100_superclass(data)))


def test_released_streams_differ_as_the_released_code_does(data, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.SVHN, "_check_integrity", lambda _: True)
    cifar = streams.cifar100(data, seed=3, released=True).parts
    assert cifar[1].test.x[:, 0, 0, 0].tolist() == list(range(10, 20))
    assert cifar[0].train.mean.shape == (1, 3, 1, 1)
    padded = streams.five_datasets(data, tasks=2, released=True).parts[1].train.x
    assert torch.equal(padded[:, :1, 2:-2, 2:-2], streams.pmnist(data).parts[0].train.x)
    assert len(streams.emnist_femnist(data, released=True).train_stream) == 20


@pytest.mark.parametrize("released", [False, True])
def test_only_the_released_tiny_imagenet_is_augmented_and_only_in_training(data, released):
    benchmark = streams.tiny_imagenet(data, tasks=1, released=released)
    train, test = benchmark.train_stream[0].dataset, benchmark.test_stream[0].dataset
    varies = [not all(torch.equal(d[0][0], d[0][0]) for _ in range(5)) for d in (train.train(), train.eval(), test)]
    assert varies == [released, False, False]


def test_a_permutation_is_shared_by_a_tasks_two_parts_and_by_no_other_task(data):
    first, second = streams.pmnist(data, tasks=2).parts
    assert torch.equal(first.train.permutation, first.test.permutation)
    assert not torch.equal(first.train[0][0], second.train[0][0])
    assert torch.equal(first.train[0][0].flatten().sort().values, second.train[0][0].flatten().sort().values)


@pytest.mark.parametrize(
    ("make", "where"),
    [
        (streams.femnist, "TalwalkarLab/leaf"),
        (streams.tiny_imagenet, "cs231n"),
        (streams.mini_imagenet, "image-net.org"),
        (streams.cifar100, "cifar100.npz"),
    ],
)
def test_missing_data_says_where_to_get_it_and_where_to_put_it(tmp_path, make, where):
    with pytest.raises(InputError, match=f"{tmp_path}.*{where}"):
        make(tmp_path)


def test_a_failed_download_and_a_cut_file_get_one_line(tmp_path, monkeypatch):
    def offline(*_, **__):
        raise urllib.error.URLError("no route")

    monkeypatch.setitem(AVALANCHE_CONFIG, "dataset_location", str(tmp_path))
    monkeypatch.setattr(torchvision.datasets.mnist, "download_and_extract_archive", offline)
    with pytest.raises(InputError, match="^Could not download mnist.*--data.*$"):
        streams.pmnist()
    write_idx(tmp_path / "MNIST/raw")
    images = tmp_path / "MNIST/raw/train-images-idx3-ubyte"
    images.write_bytes(images.read_bytes()[:999])
    with pytest.raises(InputError, match="no whole copy of mnist"):
        streams.pmnist(tmp_path)


@pytest.mark.parametrize(
    ("backbone", "shape", "weights"),
    [
        (models.mlp, (1, 28, 28), 784 * 100 + 100 * 100),
        (models.alexnet, (3, 32, 32), 64 * 48 + 128 * 576 + 256 * 512 + 2048 * 1024 + 2048 * 2048),
        (models.lenet5, (3, 32, 32), 20 * 75 + 50 * 500 + 800 * 3200 + 500 * 800),
        (models.tiny_imagenet_net, (3, 64, 64), 160 * 27 + 3 * 160 * 1440 + 640 * 2560 + 640 * 640),
        (models.reduced_resnet18, (3, 32, 32), 540 + 4 * 3600 + (7200 + 3 * 14400 + 800) * (1 + 4 + 16)),
    ],
)
def test_backbones_have_the_published_layers(backbone, shape, weights):
    network = backbone(shape, 7)
    assert sum(p.numel() for p in network[:-1].parameters() if p.dim() > 1) == weights
    assert network(torch.randn(2, *shape)).shape == (2, 7)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_dropout_drops_its_share_and_keeps_the_mean(layout):
    dropped = _survivors(torch.ones(50, 20, 10, 10).contiguous(memory_format=layout), 0.2) / 0.8
    assert dropped.unique().tolist() == [0, 1.25]
    assert float((dropped == 0).float().mean()) == pytest.approx(0.2, abs=0.005)


def test_pooling_in_evaluation_is_the_expectation_of_pooling_in_training():
    layer, x = DroppedMaxPool(0.5), torch.randn(1, 2, 5, 5)
    torch.testing.assert_close(layer(x.repeat(40_000, 1, 1, 1)).mean(0), layer.eval()(x)[0], atol=0.05, rtol=0)


def test_batch_statistics_leave_training_alone_but_predictions_depend_on_the_test_batch():
    x, features = torch.randn(8, 3, 32, 32), []
    for prepare in (lambda _: None, use_batch_statistics):
        torch.manual_seed(0)
        prepare(body := models.alexnet((3, 32, 32), 5, 0.1)[:-1])
        torch.manual_seed(1)
        features.append((body(x), body.eval()(x)[:4], body(x[:4])))
    (ours, ours_in_whole, ours_in_half), (released, released_in_whole, released_in_half) = features
    torch.testing.assert_close(released, ours)
    torch.testing.assert_close(ours_in_whole, ours_in_half)
    assert not torch.allclose(released_in_whole, released_in_half, atol=0.1)


def test_pooling_in_training_has_the_gradient_of_relu_dropout_and_pooling():
    x, results = torch.randn(4, 3, 7, 7, requires_grad=True), []
    for layer in (DroppedMaxPool(0.5), lambda x: torch.nn.functional.max_pool2d(2 * _survivors(x, 0.5) * x.relu(), 2)):
        torch.manual_seed(0)
        output = layer(x)
        results.append([output, *torch.autograd.grad(output.exp().sum(), x)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("size", "channels"), [(4, 20), (4, 1), (5, 3), (2, 7)])
def test_response_norm_has_the_values_and_gradient_of_torchs(size, channels):
    x, results = torch.randn(2, channels, 3, 4, requires_grad=True), []
    for layer in (ResponseNorm(size, 0.5), torch.nn.LocalResponseNorm(size, 0.5, 0.75)):
        output = layer(x)
        results.append([output, *torch.autograd.grad(output.exp().sum(), x)])
    torch.testing.assert_close(*results)


def test_narrow_backbones_train_on_a_processor_without_avx512():
    program = (
        "import torch; from avalanche_ext import models as m\n"
        "for backbone in m.alexnet, m.lenet5, m.reduced_resnet18, m.tiny_imagenet_net, m.convnet:\n"
        "    for width in 0.02, 0.1, 0.2, 0.35:\n"
        "        backbone((3, 32, 32), 5, width)(torch.randn(8, 3, 32, 32)).square().sum().backward()"
    )
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True, timeout=300
    )


def images_of(benchmark):
    return [[path.name for path in part.paths] for task in benchmark.parts for part in task[:2]]


@pytest.mark.parametrize("layout", ["tables", "splits by class", "splits by image"])
def test_mini_imagenet_is_the_same_in_every_layout(data, tmp_path, layout):
    root = tmp_path / "miniImageNet"
    for index, path in enumerate(sorted((data / "mini-imagenet").glob("*/*"))):
        split = ("train", "val", "test")[(index if layout == "splits by image" else index // 2) % 3]
        folder = root / ("images" if layout == "tables" else f"{split}/{path.parent.name}")
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder)
        with (root / f"{split}.csv").open("a", newline="") as table:
            table.write(f"{'filename,label' + chr(10) if not table.tell() else ''}{path.name},{path.parent.name}\r\n")
    for given in (tmp_path, root):
        assert images_of(streams.mini_imagenet(given)) == images_of(streams.mini_imagenet(data))


def test_tiny_imagenet_may_have_its_validation_images_sorted_by_class(data, tmp_path):
    root = shutil.copytree(data / "tiny-imagenet-200", tmp_path / "tinyimagenet" / "tiny-imagenet-200")
    (root / "val/val_annotations.txt").unlink()
    with pytest.raises(InputError, match="val_0.JPEG has no class.*Restore"):
        streams.tiny_imagenet(tmp_path)
    for index in range(200):
        (root / f"val/n{index}").mkdir()
        (root / f"val/images/val_{index}.JPEG").rename(root / f"val/n{index}/val_{index}.JPEG")
    assert images_of(streams.tiny_imagenet(tmp_path)) == images_of(streams.tiny_imagenet(data))


def test_a_published_set_is_checked_against_its_known_size(data, tmp_path):
    with pytest.warns(UserWarning, match="MiniImageNet has 60,000 images, but .* has 200"):
        streams.mini_imagenet(data)
    shutil.rmtree(shutil.copytree(data / "mini-imagenet", tmp_path / "mini-imagenet") / "c7")
    with pytest.raises(InputError, match="MiniImageNet has 100 classes, but .* has 99"):
        streams.mini_imagenet(tmp_path)
    with pytest.raises(InputError, match="cifar100 has 100 classes, but .* has 10"):
        streams.cifar100(data / "cifar10.npz")


def test_avalanches_own_downloads_are_reused(tmp_path, monkeypatch):
    monkeypatch.setitem(AVALANCHE_CONFIG, "dataset_location", str(tmp_path))
    monkeypatch.setattr(torchvision.datasets.mnist, "download_and_extract_archive", lambda *_, **__: 1 / 0)
    write_idx(tmp_path / "mnist/MNIST/raw")
    assert streams.pmnist().parts[0].train.checksum() == streams.pmnist(tmp_path).parts[0].train.checksum()


def test_leaf_files_that_are_split_by_user_are_named_with_the_fix(data, tmp_path):
    (shutil.copytree(data / "femnist", tmp_path / "femnist") / "train/all_data_0.json").unlink()
    with pytest.raises(InputError, match="The user u0_.* but not in .*-t sample"):
        streams.femnist(tmp_path)

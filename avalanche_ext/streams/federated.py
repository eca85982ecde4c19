"""Streams of similar tasks from LEAF's federated sets, and their mixtures with dissimilar tasks."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from avalanche.benchmarks.scenarios import CLScenario
from torch import Tensor

from avalanche_ext.core.seeding import generator
from avalanche_ext.errors import InputError
from avalanche_ext.streams.archives import read_archive, read_arrays
from avalanche_ext.streams.image_files import read_image
from avalanche_ext.streams.papers import cifar100_tasks
from avalanche_ext.streams.sources import Data, data_folder, load, locate
from avalanche_ext.streams.tasks import Images, Task, by_classes, first, make_benchmark, normalised, permuted

LEAF = "Run `preprocess.sh -s niid -t sample` in data/{0} of github.com/TalwalkarLab/leaf, and copy its data there."
DISSIMILAR_TASKS = 10
DISSIMILAR_SAMPLES = 3000


def femnist(data: Data = None, tasks: int = 10, seed: int = 0) -> CLScenario:
    """One task of 62 characters per LEAF user, drawn at random. F-EMNIST-1 has 10 tasks, and F-EMNIST-2 has 35."""
    return make_benchmark(_femnist_tasks(data, tasks, seed))


def fceleba(data: Data = None, tasks: int = 10, seed: int = 0) -> CLScenario:
    """One task per LEAF user: smiling or not, at 32×32. F-CelebA-1 has 10 tasks, and F-CelebA-2 has 20."""
    return make_benchmark(_fceleba_tasks(data, tasks, seed))


def femnist10(data: Data = None, tasks: int | None = None, seed: int = 0) -> CLScenario:
    """The ten i.i.d. FEMNIST shards published with STIL's code, in random order."""
    return _shuffled(_shards(data), tasks, seed)


def mixed(data: Data = None, tasks: int | None = None, seed: int = 0) -> CLScenario:
    """Our own stream: `femnist10`'s shards and ten permuted MNIST tasks of 3,000 samples, in random order."""
    mnist, draws = load("mnist", data), generator(seed, "permutations")
    parts = torch.randperm(len(mnist.train), generator=draws).split(DISSIMILAR_SAMPLES)[:DISSIMILAR_TASKS]
    dissimilar = [permuted(Task(mnist.train.select(part), mnist.test), draws) for part in parts]
    return _shuffled(_shards(data) + dissimilar, tasks, seed)


def emnist_femnist(data: Data = None, tasks: int | None = None, seed: int = 0, released: bool = False) -> CLScenario:
    """STIL's first mixed stream: balanced EMNIST's 47 classes in ten tasks, and F-EMNIST-1.

    `released` cuts EMNIST to 6,000 training and 800 test images, and takes `femnist10`'s shards as F-EMNIST-1.
    """
    similar, emnist = _shards(data) if released else _femnist_tasks(data, 10, seed), load("emnist", data)
    if released:
        draws = generator(seed, "samples")
        train, test = (torch.randperm(len(part), generator=draws) for part in (emnist.train, emnist.test))
        emnist = Task(emnist.train.select(train[:6000]), emnist.test.select(test[:800]))
    groups = torch.randperm(47, generator=generator(seed, "classes")).tensor_split(10)
    return _shuffled(by_classes(emnist, groups) + similar, tasks, seed)


def cifar100_fceleba(data: Data = None, tasks: int | None = None, seed: int = 0, released: bool = False) -> CLScenario:
    """STIL's second mixed stream: Split CIFAR-100, which `released` is passed to, and F-CelebA-1."""
    return _shuffled(_fceleba_tasks(data, 10, seed) + cifar100_tasks(data, None, seed, 10, released), tasks, seed)


def _shuffled(parts: Sequence[Task], tasks: int | None, seed: int) -> CLScenario:
    order = torch.randperm(len(parts), generator=generator(seed, "order"))
    return make_benchmark(first([parts[index] for index in order], tasks))


def _shards(data: Data) -> list[Task]:
    hint = "Make it from the shards at github.com/STILalg/STIL as docs/data.md describes, or use femnist-1."
    path = data_folder(data) if data_folder(data).is_file() else locate(data, "femnist10.npz", hint)
    whole = read_archive(path)
    shard_of_train, shard_of_test = map(torch.from_numpy, read_arrays(path, ("task_train", "task_test")))
    if (shard_of_train.shape, shard_of_test.shape) != (whole.train.y.shape, whole.test.y.shape):
        raise InputError(f"task_train and task_test in {path} must give one shard to each image. Save it again.")
    whole = normalised(*(replace(part, x=255 - part.x) for part in (whole.train, whole.test)))  # light ink, as in MNIST
    return [
        Task(whole.train.select(shard_of_train == shard), whole.test.select(shard_of_test == shard))
        for shard in shard_of_train.unique()
    ]


def _femnist_tasks(data: Data, tasks: int, seed: int) -> list[Task]:
    root = locate(data, "femnist", LEAF.format("femnist"))
    return _leaf_tasks(root, tasks, seed, lambda x: 1 - torch.tensor(x, dtype=torch.float32).reshape(len(x), 1, 28, 28))


def _fceleba_tasks(data: Data, tasks: int, seed: int) -> list[Task]:
    root = locate(data, "celeba", LEAF.format("celeba"))
    images = root / "raw" / "img_align_celeba"
    return _leaf_tasks(root, tasks, seed, lambda x: torch.stack([read_image(images / Path(n).name, 32) for n in x]))


def _leaf_tasks(root: Path, tasks: int, seed: int, decode: Callable[[Any], Tensor]) -> list[Task]:
    """LEAF's files come to gigabytes, so only the drawn users' samples are kept."""
    users = sorted({user for user, _ in _leaf_users(root / "test")})
    order = torch.randperm(len(users), generator=generator(seed, "users"))
    chosen = first([users[index] for index in order], tasks)

    def split(name: str) -> list[Images]:
        try:
            wanted = ((user, samples) for user, samples in _leaf_users(root / name) if user in chosen)
            found = {user: Images(decode(samples["x"]), torch.tensor(samples["y"]).long()) for user, samples in wanted}
            if any(len(part.x) != len(part.y) for part in found.values()):
                raise ValueError("a user has more images than labels, or fewer")
            if missing := [user for user in chosen if user not in found]:
                cause = f"The user {missing[0]} is in {root / 'test'} but not in {root / name}, as after `-t user`."
                raise InputError(f"{cause} {LEAF.format(root.name)}")
            return [found[user] for user in chosen]
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{root / name} is not as LEAF writes it ({error!r}). {LEAF.format(root.name)}") from None

    return list(map(normalised, split("train"), split("test")))


def _leaf_users(folder: Path) -> Iterator[tuple[str, Any]]:
    files = sorted(path for path in folder.glob("*.json") if not path.name.startswith("."))
    if not files:
        raise InputError(f"{folder} has no JSON files. {LEAF.format(folder.parent.name)}")
    for path in files:
        try:
            users = dict(json.loads(path.read_bytes())["user_data"])
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(f"{path} is cut short or is not a LEAF file ({error!r}). Make it again.") from None
        yield from users.items()

"""Make a run's data: its benchmark, and the streams that it trains and is scored on."""

import hashlib
import inspect
import json
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from avalanche.benchmarks.scenarios import CLScenario, DatasetExperience, EagerCLStream

from avalanche_ext.core.seeding import generator, seed_globals
from avalanche_ext.datasets.batches import read
from avalanche_ext.datasets.experiences import classes, classes_of, task_labels
from avalanche_ext.errors import InputError
from avalanche_ext.experiments import catalog
from avalanche_ext.experiments.settings import Run
from avalanche_ext.inspection.nests import checksum, tensors_in
from avalanche_ext.streams import from_archive, own_data
from avalanche_ext.streams.scenarios import with_stream_ids
from avalanche_ext.streams.tasks import first, make_benchmark

VALIDATION_SHARE = 0.1
HUB_IMAGE_SIZE = 224  # Most image models on the Hub were trained at this size.


@dataclass
class Stream:
    train: list[Any]
    scored: list[Any]
    input_shape: tuple[int, ...]
    classes: int
    has_tokens: bool

    @property
    def scored_name(self) -> str:
        return self.scored[0].origin_stream.name

    @cached_property
    def task_labels(self) -> set[int]:
        return {label for experience in self.train for label in task_labels(experience)}


def build_benchmark(run: Run, seed: int) -> Any:
    return _benchmark(run.benchmark, run.data, run.tasks, seed, run.scenario, benchmark_arguments(run))


def benchmark_arguments(run: Run) -> str:
    """The user's own, and those that follow from the run's model. They are JSON, so that they can key a cache."""
    arguments = ({"tokenizer": tokenizer} if (tokenizer := _tokenizer_of(run)) else {}) | run.benchmark_args
    if run.benchmark == "folder" and catalog.is_hub_model(run.model or "") and _is_folder(run.data):
        # The reader's default would shrink the photos, only for the model to enlarge them again.
        arguments = {"image_size": min(run.image_size or HUB_IMAGE_SIZE, own_data.MAX_IMAGE_SIZE)} | arguments
    return json.dumps(arguments)


def _is_folder(data: str | None) -> bool:
    return data is not None and Path(data).expanduser().is_dir()


def _tokenizer_of(run: Run) -> str | None:
    if run.benchmark != "texts":
        return None
    is_given = "tokenizer" in run.benchmark_args
    if run.data is None or not (is_given or catalog.is_hub_model(run.model or "")):
        raise InputError("--benchmark texts needs --data with a CSV file, and --model with a text model on the Hub.")
    return None if is_given else run.model


@lru_cache(maxsize=1)
def _benchmark(name: str, data: str | None, tasks: int | None, seed: int, scenario: str, arguments: str) -> Any:
    make, given = catalog.resolve("benchmark", name, catalog.BENCHMARKS), json.loads(arguments)
    if name == "folder":
        if data is None:
            raise InputError("--benchmark folder needs --data with the folder or .npz archive to read.")
        if Path(data).expanduser().is_file():
            return catalog.call(name, from_archive, {}, {"data": data, "tasks": tasks, **given})
    offered = {"seed": seed, "return_task_id": scenario == "task", "data": data, "dataset_root": data}
    offered |= {"tasks": tasks, "n_experiences": tasks}
    offered |= {"class_ids_from_zero_in_each_exp": True} if scenario == "domain" else {}
    fixed = catalog.BENCHMARKS[name].fixed if name in catalog.BENCHMARKS else {}
    offered = {**fixed, **{key: value for key, value in offered.items() if value is not None}}
    if data is not None and not {"data", "dataset_root"} & inspect.signature(make).parameters.keys():
        raise InputError(f"The benchmark {name} reads no files. Leave out --data, or name another with --benchmark.")
    seed_globals(torch.device("cpu"), seed, "benchmark")
    benchmark = catalog.call(name, make, offered, given)
    if not hasattr(benchmark, "train_stream") or not hasattr(benchmark, "test_stream"):
        raise InputError(f"{name} returned a {type(benchmark).__name__}. It must return an Avalanche benchmark.")
    return benchmark


def data_checksum(run: Run, seed: int) -> str:
    """Of every sample of the stream that this seed gives."""
    _benchmark.cache_clear()  # The files may have changed since an earlier job in this process.
    benchmark = build_benchmark(run, seed)
    if hasattr(benchmark, "parts"):
        checksums = [part and part.checksum() for task in benchmark.parts for part in task[:3]]
        return hashlib.sha256(repr(checksums).encode()).hexdigest()[:16]
    datasets = [each.dataset.eval() for name in sorted(benchmark.streams) for each in benchmark.streams[name]]
    seed_globals(torch.device("cpu"), "checksum")
    batches = (batch for dataset in datasets for batch in read(dataset, torch.arange(len(dataset)), 256))
    return checksum(tensor for batch in batches for tensor in tensors_in(batch))


def build_stream(run: Run) -> Stream:
    benchmark = build_benchmark(run, run.seed)
    if (run.heads == "one" or run.scenario != "task") and hasattr(benchmark, "parts"):
        parts = benchmark.parts if run.scenario == "task" else with_stream_ids(benchmark.parts, run.scenario == "class")
        benchmark = make_benchmark(parts, task_labels=False)
    train, test = list(benchmark.train_stream), list(benchmark.test_stream)
    if len(test) != len(train):
        raise InputError(f"{run.benchmark} has {len(train)} training and {len(test)} test experiences. Pair them up.")
    # The head is sized on the whole stream, so that tuning on the first tasks uses the same model.
    listed_classes = [(experience, classes(experience)) for experience in (*train, *test)]
    class_count = 1 + max(max(own) for _, own in listed_classes)
    for experience, own in listed_classes:
        vars(experience).setdefault("classes_in_this_experience", own)  # Avalanche's own strategies grow heads by it.
    train = list(first(train, run.first_tasks or run.tasks))
    if run.method.family == "der" and not hasattr(train[0].dataset, "targets"):  # Its buffer is balanced by them.
        listed = (e.dataset.update_data_attribute("targets", classes_of(e.dataset).tolist()) for e in train)
        train = _as_stream("train", list(map(_like, train, listed)))
    if run.split == "test":
        scored = test
    elif "valid" in benchmark.streams:
        scored = list(benchmark.streams["valid"])
    else:
        train, scored = _set_validation_aside(train)
    if run.shots:
        train = _few_of_each_class(train, run.shots, run.seed)
    if run.test_shots:
        scored = _few_of_each_class(scored, [run.test_shots], run.seed)
    if run.statistics == "batch":  # A batch of one class would be normalised into nonsense.
        scored = _shuffled(scored)
    example = train[0].dataset[0][0]
    has_tokens = isinstance(example, torch.Tensor) and example.dim() == 1 and not example.is_floating_point()
    return Stream(train, scored[: len(train)], tuple(example.shape), class_count, has_tokens)


def _few_of_each_class(experiences: list[Any], shots: list[int], seed: int) -> list[Any]:
    """`shots` go to the tasks in turn, and the last to all further ones. A smaller class is taken whole."""
    parts = []
    for task, experience in enumerate(experiences):
        y, count = classes_of(experience.dataset), shots[min(task, len(shots) - 1)]
        order = torch.randperm(len(y), generator=generator(seed, "shots", task))
        chosen = torch.cat([order[y[order] == label][:count] for label in y.unique()])
        parts.append(_like(experience, experience.dataset.subset(chosen.sort().values.tolist())))
    return _as_stream(experiences[0].origin_stream.name, parts)


def _set_validation_aside(experiences: list[Any]) -> tuple[list[Any], list[Any]]:
    streams: dict[str, list[Any]] = {"train": [], "scored": []}
    for experience in experiences:
        order = torch.randperm(len(experience.dataset), generator=generator("validation")).tolist()
        count = max(1, int(VALIDATION_SHARE * len(order)))
        streams["train"].append(_like(experience, experience.dataset.subset(order[count:])))
        streams["scored"].append(_like(experience, experience.dataset.subset(order[:count])))
    split = CLScenario([EagerCLStream(name, parts) for name, parts in streams.items()])
    return list(split.streams["train"]), list(split.streams["scored"])


def _shuffled(experiences: list[Any]) -> list[Any]:
    orders = [torch.randperm(len(e.dataset), generator=generator("scoring")).tolist() for e in experiences]
    parts = [_like(e, e.dataset.subset(order)) for e, order in zip(experiences, orders, strict=True)]
    return _as_stream(experiences[0].origin_stream.name, parts)


def _as_stream(name: str, experiences: list[Any]) -> list[Any]:
    return list(CLScenario([EagerCLStream(name, experiences)]).streams[name])


def all_at_once(experiences: list[Any]) -> Any:
    dataset = type(experiences[0].dataset)([experience.dataset for experience in experiences])
    return EagerCLStream("train", [DatasetExperience(dataset=dataset)])[0]


def _like(experience: Any, dataset: Any) -> DatasetExperience:
    part = DatasetExperience(dataset=dataset)
    part.task_labels, part.classes_in_this_experience = task_labels(experience), classes(experience)
    part.benchmark = getattr(experience, "benchmark", None)  # Avalanche's confusion matrix asks for it.
    return part

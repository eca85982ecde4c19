"""Make a run's data, model and strategy."""

import hashlib
import inspect
import json
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import torch
from avalanche.benchmarks.scenarios import CLScenario, DatasetExperience, EagerCLStream
from avalanche.training.plugins import EvaluationPlugin
from torch import nn

from avalanche_ext.core.seeding import generator, seed_globals
from avalanche_ext.datasets.batches import read
from avalanche_ext.datasets.experiences import classes, classes_of, task_labels
from avalanche_ext.errors import InputError
from avalanche_ext.experiments import baselines, catalog
from avalanche_ext.experiments.augmentation import Augmentation
from avalanche_ext.experiments.schedules import schedule_plugins
from avalanche_ext.experiments.settings import Run
from avalanche_ext.hosts.loop import Loop
from avalanche_ext.models import MultiHead
from avalanche_ext.models.layers import use_batch_statistics
from avalanche_ext.models.pretrained import pretrained_classifier
from avalanche_ext.streams import from_archive
from avalanche_ext.streams.scenarios import with_stream_ids
from avalanche_ext.streams.tasks import first, make_benchmark

VALIDATION_SHARE = 0.1
# With no epochs given, a task gets about this many steps, within these epochs.
AUTO_STEPS, AUTO_EPOCHS = 400, (3, 50)
EVAL_BATCH_VALUES, VALUES_PER_TOKEN = 2**19, 256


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


def _call(name: str, make: Callable[..., Any], offered: dict[str, Any], given: dict[str, Any]) -> Any:
    """Pass all that is `given`, and whatever is `offered` that `make` names."""
    signature = inspect.signature(make)
    arguments = {**{key: value for key, value in offered.items() if key in signature.parameters}, **given}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(f"Cannot call {name}: {error}. It takes: {', '.join(signature.parameters)}.") from None
    return make(**arguments)


def build_benchmark(run: Run, seed: int) -> Any:
    arguments = ({"tokenizer": tokenizer} if (tokenizer := tokenizer_of(run)) else {}) | run.benchmark_args
    return _benchmark(run.benchmark, run.data, run.tasks, seed, run.scenario, json.dumps(arguments))


def tokenizer_of(run: Run) -> str | None:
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
            return _call(name, from_archive, {}, {"data": data, "tasks": tasks, **given})
    offered = {"seed": seed, "return_task_id": scenario == "task", "data": data, "dataset_root": data}
    offered |= {"tasks": tasks, "n_experiences": tasks}
    offered |= {"class_ids_from_zero_in_each_exp": True} if scenario == "domain" else {}
    fixed = catalog.BENCHMARKS[name].fixed if name in catalog.BENCHMARKS else {}
    offered = {**fixed, **{key: value for key, value in offered.items() if value is not None}}
    if data is not None and not {"data", "dataset_root"} & inspect.signature(make).parameters.keys():
        raise InputError(f"The benchmark {name} reads no files. Leave out --data, or name another with --benchmark.")
    seed_globals(torch.device("cpu"), seed, "benchmark")
    benchmark = _call(name, make, offered, given)
    if not hasattr(benchmark, "train_stream") or not hasattr(benchmark, "test_stream"):
        raise InputError(f"{name} returned a {type(benchmark).__name__}. It must return an Avalanche benchmark.")
    return benchmark


def data_checksum(run: Run) -> str:
    """Of the stream at seed 0. All of our own streams' data counts, and a sample of anyone else's."""
    _benchmark.cache_clear()  # The files may have changed since an earlier job in this process.
    benchmark, digest = build_benchmark(run, 0), hashlib.sha256()
    if hasattr(benchmark, "parts"):
        digest.update(repr([part and part.checksum() for task in benchmark.parts for part in task[:3]]).encode())
    else:
        for experience in (*benchmark.train_stream, *benchmark.test_stream):
            dataset = experience.dataset.eval()
            digest.update(str(len(dataset)).encode())
            for batch in read(dataset, torch.linspace(0, len(dataset) - 1, 64).long(), 64):
                digest.update(b"".join(column.cpu().contiguous().numpy().tobytes() for column in batch[:2]))
    return digest.hexdigest()[:16]


def build_stream(run: Run) -> Stream:
    benchmark = build_benchmark(run, run.seed)
    if (run.heads == "one" or run.scenario != "task") and hasattr(benchmark, "parts"):
        parts = benchmark.parts if run.scenario == "task" else with_stream_ids(benchmark.parts, run.scenario == "class")
        benchmark = make_benchmark(parts, task_labels=False)
    train, test = list(benchmark.train_stream), list(benchmark.test_stream)
    if len(test) != len(train):
        raise InputError(f"{run.benchmark} has {len(train)} training and {len(test)} test experiences. Pair them up.")
    # The head is sized on the whole stream, so that tuning on the first tasks uses the same model.
    class_count = 1 + max(max(classes(experience)) for experience in (*train, *test))
    train = list(first(train, run.first_tasks or run.tasks))
    if run.strategy == "der" and not hasattr(train[0].dataset, "targets"):  # Its buffer is balanced by them.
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
    return part


def with_automatic_choices(run: Run, stream: Stream) -> Run:
    steps = sum(math.ceil(len(experience.dataset) / run.batch_size) for experience in stream.train) / len(stream.train)
    epochs = min(max(round(AUTO_STEPS / steps), AUTO_EPOCHS[0]), AUTO_EPOCHS[1])
    model = "convnet" if len(stream.input_shape) == 3 else "mlp"
    return run.model_copy(update={"model": run.model or model, "epochs": run.epochs or epochs})


def build_model(run: Run, stream: Stream) -> nn.Module:
    assert run.model is not None
    seed_globals(torch.device(run.device), run.seed, "model")
    is_pretrained, shape = catalog.is_hub_model(run.model), None if stream.has_tokens else stream.input_shape
    model = (
        pretrained_classifier(run.model, shape, stream.classes, run.image_size, run.lora_rank)
        if is_pretrained
        else _named_model(run.model, run.width, stream)
    )
    if run.statistics == "batch":
        use_batch_statistics(model)
    if run.strategy in baselines.SPECIAL_MODELS:
        return baselines.SPECIAL_MODELS[run.strategy](run, model)
    if (is_pretrained or run.model in catalog.MODELS) and run.heads == "per-task":
        assert isinstance(model, nn.Sequential)
        return MultiHead(model[:-1], cast(nn.Linear, model[-1]).in_features, stream.classes)
    path = catalog.STRATEGIES.get(run.strategy, catalog.Entry("")).path
    is_baseline = path.startswith(baselines.__name__) or run.strategy == "prototypes"
    return baselines.giving_logits(model) if is_baseline else model


def _named_model(name: str, width: float, stream: Stream) -> nn.Module:
    offered = {"input_shape": stream.input_shape, "input_size": math.prod(stream.input_shape)}
    offered |= dict.fromkeys(("classes", "num_classes"), stream.classes)
    offered |= catalog.MODELS[name].fixed if name in catalog.MODELS else {}
    model = _call(name, catalog.resolve("model", name, catalog.MODELS), offered, {} if width == 1 else {"width": width})
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} returned a {type(model).__name__}. It must return a torch.nn.Module.")
    return model


def _optimizer(run: Run, model: nn.Module) -> torch.optim.Optimizer:
    if run.optimizer == "sgd":
        return torch.optim.SGD(model.parameters(), run.lr, run.momentum, weight_decay=run.weight_decay)
    kind = torch.optim.AdamW if run.optimizer == "adamw" else torch.optim.Adam
    return kind(model.parameters(), run.lr, weight_decay=run.weight_decay, fused=True)


def _plugins(run: Run, stream: Stream) -> list[Any]:
    if not run.crop_padding and not run.flip:
        return schedule_plugins(run)
    if len(stream.input_shape) != 3:
        raise InputError(
            f"crop_padding and flip need images, not inputs of shape {stream.input_shape}. Leave them out."
        )
    return [*schedule_plugins(run), Augmentation(run.crop_padding, run.flip)]


def build_strategy(run: Run, stream: Stream, metrics: Any) -> Any:
    device = torch.device(run.device)
    if (device.index or 0) >= torch.get_device_module(device).device_count():
        raise InputError(f"This machine has no device {run.device}. Use --device cpu.")
    model = build_model(run, stream).to(run.device)
    make = catalog.resolve("strategy", run.strategy, catalog.STRATEGIES)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No loggers specified")
        evaluator = EvaluationPlugin(metrics, collect_all=False)
    values = math.prod(stream.input_shape) * (VALUES_PER_TOKEN if stream.has_tokens else 1)
    fitting = EVAL_BATCH_VALUES // (3 * run.image_size**2 if run.image_size else values)
    arguments = {
        "model": model,
        "optimizer": _optimizer(run, model),
        "criterion": nn.CrossEntropyLoss(),
        "train_mb_size": run.batch_size,
        "train_epochs": run.epochs,
        "eval_mb_size": run.batch_size if run.statistics == "batch" else max(run.batch_size, fitting),
        "device": run.device,
        "plugins": _plugins(run, stream),
        "evaluator": evaluator,
    }
    if inspect.isclass(make) and issubclass(make, Loop):
        arguments["seed"] = run.seed
    try:
        return make(**arguments, **run.options)
    except (TypeError, InputError) as error:
        raise InputError(f"Cannot build {run.label}: {error} Check its arguments.") from None

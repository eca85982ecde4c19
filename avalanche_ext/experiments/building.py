"""Make a run's model, optimizer and strategy."""

import inspect
import math
import warnings
from typing import Any, cast

import torch
from avalanche.training.plugins import EvaluationPlugin
from torch import nn

from avalanche_ext.core.seeding import seed_globals
from avalanche_ext.datasets.batches import read
from avalanche_ext.errors import InputError
from avalanche_ext.experiments import baselines, catalog
from avalanche_ext.experiments.augmentation import Augmentation
from avalanche_ext.experiments.own_heads import with_head_per_task
from avalanche_ext.experiments.planning import variant_name
from avalanche_ext.experiments.run_data import Stream
from avalanche_ext.experiments.schedules import schedule_plugins
from avalanche_ext.experiments.settings import Run
from avalanche_ext.experiments.task_statistics import TaskStatistics
from avalanche_ext.hosts.loop import Loop
from avalanche_ext.models import MultiHead
from avalanche_ext.models.layers import use_batch_statistics
from avalanche_ext.models.pretrained import pretrained_classifier

# With no epochs given, a task gets about this many steps, within these epochs.
AUTO_STEPS, AUTO_EPOCHS = 400, (3, 50)
EVAL_BATCH_VALUES, VALUES_PER_TOKEN = 2**19, 256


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
    if (family := run.method.family) in baselines.SPECIAL_MODELS:
        return baselines.SPECIAL_MODELS[family](run, model)
    if (is_pretrained or run.model in catalog.MODELS) and run.heads == "per-task":
        assert isinstance(model, nn.Sequential)
        return MultiHead(model[:-1], cast(nn.Linear, model[-1]).in_features, stream.classes)
    if run.method.is_made_of_parts:
        return model
    model = model if family is None else baselines.giving_logits(model)
    # A function may make one of our strategies, which needs no heads, but takes them too.
    if run.heads == "per-task" and _has_task_labels(run, stream):
        (x, *_), *_ = read(stream.train[0].dataset.eval(), torch.zeros(2, dtype=torch.long), 2)
        return with_head_per_task(model, x)
    return model


def _has_task_labels(run: Run, stream: Stream) -> bool:
    return run.scenario == "task" and len(stream.task_labels) > 1


def _named_model(name: str, width: float, stream: Stream) -> nn.Module:
    offered = {"input_shape": stream.input_shape, "input_size": math.prod(stream.input_shape)}
    offered |= dict.fromkeys(("classes", "num_classes"), stream.classes)
    offered |= catalog.MODELS[name].fixed if name in catalog.MODELS else {}
    model = catalog.call(
        name, catalog.resolve("model", name, catalog.MODELS), offered, {} if width == 1 else {"width": width}
    )
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} returned a {type(model).__name__}. It must return a torch.nn.Module.")
    return model


def _optimizer(run: Run, model: nn.Module) -> torch.optim.Optimizer:
    if run.optimizer == "sgd":
        return torch.optim.SGD(model.parameters(), run.lr, run.momentum, weight_decay=run.weight_decay)
    kind = torch.optim.AdamW if run.optimizer == "adamw" else torch.optim.Adam
    return kind(model.parameters(), run.lr, weight_decay=run.weight_decay, fused=True)


def _plugins(run: Run, stream: Stream) -> list[Any]:
    plugins = schedule_plugins(run)
    if not run.method.is_made_of_parts and run.statistics == "running" and _has_task_labels(run, stream):
        plugins.append(TaskStatistics())
    if not run.crop_padding and not run.flip:
        return plugins
    if len(stream.input_shape) != 3:
        raise InputError(
            f"crop_padding and flip need images, not inputs of shape {stream.input_shape}. Leave them out."
        )
    return [*plugins, Augmentation(run.crop_padding, run.flip)]


def build_strategy(run: Run, stream: Stream, metrics: Any) -> Any:
    device = torch.device(run.device)
    if (device.index or 0) >= torch.get_device_module(device).device_count():
        raise InputError(f"This machine has no device {run.device}. Use --device cpu.")
    if run.method.family == "packnet" and run.schedule == "plateau":
        raise InputError("packnet prunes at a fixed epoch, and a plateau may end a task before. Set another schedule.")
    model = build_model(run, stream).to(run.device)
    if run.method.family is None and not run.method.is_made_of_parts:
        baselines.in_usual_layout(model)
    make = run.method.make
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
    except (TypeError, ValueError, AssertionError) as error:  # Avalanche checks arguments by assertions.
        given = variant_name(run.strategy, run.options)
        raise InputError(f"Cannot build {given}: {str(error).rstrip('.')}. Check its arguments.") from None

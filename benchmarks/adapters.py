"""STILPlus on one LoRA adapter, against one PEFT adapter per task. A stopped command resumes.

`--data` holds clinc150.csv (split, domain, intent, text), CIFAR-100, and as asc/ the folder dat/ of Ke et al.'s
LifelongSentClass. Each contender takes the best of three learning rates on validation data.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import joblib
import torch
import transformers
from adapter_streams import STREAMS, Samples, Stream
from recording import record, show
from speed import EpochTimer, own_peak_megabytes, prepare, spread
from torch import Tensor, nn

from avalanche_ext import STILPlus
from avalanche_ext.experiments.tables import mean_and_deviation
from avalanche_ext.inspection.nests import logits_of
from avalanche_ext.streams import from_datasets

BATCH = 16
RATES = (1e-3, 3e-3, 9e-3)
HEAD_RATES = (3e-3, 1.5e-2, 7.5e-2)
TUNING_TASKS = {"clinc150": 2, "sentiment": 19, "cifar100": 2}
HEADS, ONE_ADAPTER, ADAPTERS = "A head per task", "One adapter, a head per task", "An adapter per task"
OURS, NO_LABELS, TUNED_EARLY = "STILPlus", "STILPlus, no task labels", "STILPlus, tuned on five tasks"
SHARES = {OURS: None, "STILPlus, an eighth": 1 / 8, "STILPlus, a twentieth": 1 / 20}  # of an adapter's bytes

Result = dict[str, float]
cached = joblib.Memory("results/adapters", verbose=0).cache


def batches(stream: Stream, samples: Samples, size: int, shuffle: bool = False) -> Iterator[tuple[dict, Tensor]]:
    for rows in (torch.randperm(len(samples)) if shuffle else torch.arange(len(samples))).split(size):
        x = dict(stream.collate([samples[row] for row in rows]))
        yield x, x.pop("labels")


@torch.no_grad()
def accuracy(stream: Stream, samples: Samples, predict: Callable[[dict], Any]) -> float:
    right = sum(int((logits_of(predict(x)).argmax(1) == y).sum()) for x, y in batches(stream, samples, 64))
    return right / len(samples)


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight.detach().clone() for name, weight in model.named_parameters() if weight.requires_grad}


def bfloat16_bytes(values: dict[str, Tensor]) -> int:
    return 2 * sum(value.numel() for value in values.values())


def fit(model: nn.Module, stream: Stream, samples: Samples, rate: float) -> None:
    optimizer = torch.optim.AdamW([weight for weight in model.train().parameters() if weight.requires_grad], rate)
    for epoch in range(stream.epochs):
        optimizer.param_groups[0]["lr"] = rate * (1 - epoch / stream.epochs)
        for x, y in batches(stream, samples, BATCH, shuffle=True):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(logits_of(model(**x)), y)
            loss.backward()
            optimizer.step()


class FallingRate(EpochTimer):
    """As in `fit`."""

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        share = 1 - strategy.clock.train_exp_epochs / strategy.train_epochs
        strategy.optimizer.param_groups[0]["lr"] = share * strategy.optimizer.defaults["lr"]
        super().before_training_epoch(strategy)


def with_heads(stream: Stream, train: list[Samples], scored: list[Samples], rate: float) -> Result:
    """On the features that the adapters' heads read."""
    model, scores = stream.model(stream.classes).eval().get_base_model(), []

    @torch.no_grad()
    def features(x: dict) -> Tensor:
        return model.forward_features(x["x"]).mean((2, 3)) if "x" in x else model.features(**x)

    for own, test in zip(train, scored, strict=True):
        rows = [pair for x, y in batches(stream, own, 64) for pair in zip(features(x).float(), y, strict=True)]
        head = nn.Linear(len(rows[0][0]), stream.classes)
        on_features = stream._replace(collate=torch.utils.data.default_collate)
        fit(head, on_features, [{"input": x, "labels": y} for x, y in rows], rate)
        scores.append(accuracy(stream, test, lambda x, head=head: head(features(x))))
    size = bfloat16_bytes(trainable(head))
    return {"acc": statistics.fmean(scores), "file": size, "added": size}


def with_peft(stream: Stream, train: list[Samples], scored: list[Samples], rate: float, shared: bool) -> Result:
    model, kept, seconds = stream.model(stream.classes), [], 0.0
    start = trainable(model)
    own = {name: value for name, value in start.items() if not (shared and "lora_" in name)}
    for samples in train:
        model.load_state_dict(own, strict=False)
        started = time.perf_counter()
        fit(model, stream, samples, rate)
        seconds += time.perf_counter() - started
        kept.append({name: value.bfloat16() for name, value in trainable(model).items() if name in own})
    scores = []
    for values, test in zip(kept, scored, strict=True):
        model.eval().load_state_dict(values, strict=False)
        scores.append(accuracy(stream, test, lambda x: model(**x)))
    added, whole = bfloat16_bytes(own), bfloat16_bytes(start)
    return {"acc": statistics.fmean(scores), "file": added + (whole - added) / len(train), "added": added} | {
        "seconds": seconds,
        "step_seconds": seconds,
    }


def with_stil_plus(stream: Stream, train: list[Samples], scored: list[Samples], rate: float, name: str) -> Result:
    infers = name == NO_LABELS
    if infers:
        train, scored = (
            [[s | {"labels": s["labels"] + task * stream.classes} for s in own] for task, own in enumerate(split)]
            for split in (train, scored)
        )
    model, timer, share = stream.model(stream.classes * (len(train) if infers else 1)), FallingRate(), SHARES.get(name)
    strategy = STILPlus(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), rate),
        train_mb_size=BATCH,
        eval_mb_size=64,
        train_epochs=stream.epochs,
        plugins=[timer],
        evaluator=None,
        infer_task=infers,
        task_bytes=share and int(share * bfloat16_bytes(trainable(model))),
    )
    result, first, sizes = dict.fromkeys(("seconds", "step_seconds", "drift"), 0.0), [], []
    for task, experience in enumerate(from_datasets(train, scored, stream.collate).train_stream):
        started = time.perf_counter()
        strategy.train(experience)
        result["seconds"] += time.perf_counter() - started
        result["step_seconds"] += timer.seconds
        x, _ = next(batches(stream, scored[task], 2))
        first.append((x, strategy.predict(x, task)))
        drifts = (float((strategy.predict(x, old) - then).abs().max()) for old, (x, then) in enumerate(first))
        result["drift"] = max(result["drift"], *drifts)
        if task in (0, len(train) - 1):
            with tempfile.TemporaryDirectory() as folder:
                strategy.save(path := Path(folder, "tasks"), inference_only=True, frozen_weights=False)
                sizes.append(path.stat().st_size)

    def mean_accuracy(predict: Callable[[dict, int], Tensor]) -> float:
        return statistics.fmean(accuracy(stream, own, lambda x, t=t: predict(x, t)) for t, own in enumerate(scored))

    result["acc"] = mean_accuracy(lambda x, task: strategy.predict(x, None if infers else task))
    if infers:
        finished = strategy.method._finished
        result["router"] = mean_accuracy(lambda x, _: finished.router.by_class(finished.evidence(x)))
    return result | {"file": sizes[-1] / len(train), "added": (sizes[-1] - sizes[0]) / (len(train) - 1)}


def measure(data: Path, title: str, name: str, rate: float, seed: int, split: str, tasks: int | None) -> Result:
    prepare()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    stream = STREAMS[title](data, seed)
    torch.manual_seed(seed)
    arguments = stream, stream.parts["train"][:tasks], stream.parts[split][:tasks], rate
    if name == HEADS:
        result = with_heads(*arguments)
    elif name in (ONE_ADAPTER, ADAPTERS):
        result = with_peft(*arguments, shared=name == ONE_ADAPTER)
    else:
        result = with_stil_plus(*arguments, name)
    return result | {"peak": own_peak_megabytes()}


def best_rate(data: Path, title: str, name: str) -> float:
    """The variants of STILPlus take the rate of its default."""
    tasks = 5 if name == TUNED_EARLY else TUNING_TASKS[title]
    name = OURS if name.startswith(OURS) else name

    def validation(rate: float) -> float:
        return show({name: rate} | cached(measure)(data, title, name, rate, 0, "val", tasks))["acc"]

    return max(HEAD_RATES if name == HEADS else RATES, key=validation)


def compare(data: Path, title: str, seeds: list[int]) -> list[dict[str, Any]]:
    rows = []
    for name in [HEADS, ADAPTERS, ONE_ADAPTER, *SHARES, TUNED_EARLY if title == "sentiment" else NO_LABELS]:
        rate, own_seeds = best_rate(data, title, name), seeds[:1] if SHARES.get(name) else seeds
        method = OURS if name == TUNED_EARLY else name
        runs = [cached(measure)(data, title, method, rate, seed, "test", None) for seed in own_seeds]
        row = {"Method": name, "Rate": rate, "Seeds": len(runs)}
        row |= {"ACC %": mean_and_deviation([run["acc"] for run in runs], 100, 2)}
        for heading, key in (("File per task, kB", "file"), ("A further task, kB", "added")):
            row[heading] = round(statistics.fmean(run[key] for run in runs) / 1000, 1)
        rows.append(show(row | {"Logit drift": max(run["drift"] for run in runs) if "drift" in runs[0] else ""}))
    if "router" in runs[0]:
        router = mean_and_deviation([run["router"] for run in runs], 100, 2)
        rows.append(show(dict.fromkeys(rows[0], "") | {"Method": "Its router alone", "ACC %": router}))
    return rows


def costs(data: Path, title: str, rounds: int = 2) -> dict[str, Any]:
    """Over three tasks, each run in a process of its own."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        calls = [(data, title, name, RATES[1], 0, "val", 3) for name in (ADAPTERS, OURS) * rounds]
        runs = pool.starmap(measure, calls, chunksize=1)
    headings = {"step_seconds": "Step", "seconds": "Whole task", "peak": "Peak memory"}
    pairs = list(zip(runs[::2], runs[1::2], strict=True))
    return show({"Stream": title} | {h: spread([b[key] / a[key] for a, b in pairs]) for key, h in headings.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=[*STREAMS, "cost"], help="`cost` needs an idle machine")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    given = parser.parse_args()
    if given.part == "cost":
        rows = [costs(given.data, title) for title in STREAMS]
    else:
        rows = compare(given.data, given.part, given.seeds)
    record(f"adapters-{given.part}", rows, seeds=given.seeds)


if __name__ == "__main__":
    main()

"""A task per customer: a user's own loop against ours, and what serving many tasks costs.

`--data` holds clinc150.csv (split, domain, intent, text). Each of its domains is a customer.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from adapter_streams import Samples, Stream, clinc150, minilm
from adapters import BATCH, accuracy, batches
from peft import LoraConfig, get_peft_model
from recording import record, show
from speed import own_peak_megabytes, spread
from torch import nn

import avalanche_ext
from avalanche_ext import STILPlus
from avalanche_ext.experiments.tables import mean_and_deviation

RATE, CUSTOMERS, SEEDS = 3e-3, 3, [0, 1, 2]
SERVED_TASKS, NEW_TOKENS = 100, 8


def strategy_for(model: nn.Module, **options: object) -> STILPlus:
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    return STILPlus(model=model, optimizer=optimizer, train_mb_size=BATCH, eval_mb_size=64, **options)


def stepper(model: nn.Module) -> Callable[[dict, torch.Tensor], float]:
    """A plain loop's step, which returns its seconds."""
    optimizer = torch.optim.AdamW(model.train().parameters(), RATE)

    def step(x: dict, y: torch.Tensor) -> float:
        started = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(**x), y).backward()
        optimizer.step()
        return time.perf_counter() - started

    return step


def in_own_loop(strategy: STILPlus, stream: Stream, samples: Samples, plain: nn.Module | None) -> float:
    """With a `plain` model, each batch also trains that, and the result is the ratio of the two loops' times."""
    steps, ours, theirs = stream.epochs * -(-len(samples) // BATCH), 0.0, 0.0
    with strategy.learning(samples, steps=steps, collate_fn=stream.collate):
        step, plain_step = stepper(strategy.model), plain and stepper(plain)
        for _ in range(stream.epochs):
            for x, y in batches(stream, samples, BATCH, shuffle=True):
                ours += step(x, y)
                theirs += plain_step(x, y) if plain_step else 0
    return ours / theirs if theirs else 0


def loops(data: Path) -> None:
    scores, ratios = {"learn": [], "learning, with a plain loop": []}, []
    for seed in SEEDS:
        stream = clinc150(data, seed)
        for way, found in scores.items():
            torch.manual_seed(seed)
            strategy = strategy_for(stream.model(2), train_epochs=stream.epochs, seed=seed)
            for task, samples in enumerate(stream.parts["train"][:CUSTOMERS]):
                if way == "learn":
                    strategy.learn(samples, collate_fn=stream.collate)
                elif ratio := in_own_loop(strategy, stream, samples, stream.model(15) if task == 1 else None):
                    ratios.append(ratio)
            tests = enumerate(stream.parts["test"][:CUSTOMERS])
            found.append(
                statistics.fmean(
                    accuracy(stream, test, lambda x, t=t, s=strategy: s.predict(x, t)) for t, test in tests
                )
            )
    steps = ["", spread(ratios)]
    rows = [
        show({"Trained by": way, "ACC %": mean_and_deviation(found, 100, 2), "Step / a step without us": step})
        for (way, found), step in zip(scores.items(), steps, strict=True)
    ]
    record("customers-loops", rows, seeds=SEEDS)


def with_random_adapters(model: nn.Module, samples: Samples, tasks: int, path: Path, **options: object) -> None:
    """What serving costs does not depend on what the tasks have learnt."""
    strategy = strategy_for(model, forward_transfer=False, seed=0, **options)
    for _ in range(tasks):
        with strategy.learning(samples), torch.no_grad():
            for parameter in (each for each in model.parameters() if each.requires_grad):
                parameter.normal_(std=0.05)
    strategy.save(path, inference_only=True)


def gpt2() -> nn.Module:
    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True))


def generation(path: Path) -> dict[str, str]:
    ids = torch.randint(1000, (2, 8))
    with_random_adapters(gpt2(), [{"input_ids": row, "labels": row} for row in ids], 10, path, criterion=None)
    module, ratios = avalanche_ext.load(path, gpt2()), []
    exported = {task: module.export(task) for task in module.finished_tasks()}
    prompt = {"input_ids": ids[:1], "attention_mask": torch.ones_like(ids[:1]), "pad_token_id": 0}
    prompt |= {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    for _ in range(5):
        seconds = [0.0, 0.0]
        for task, model in exported.items():
            started = time.perf_counter()
            ours = module.generate(**prompt, task=task)
            between = time.perf_counter()
            assert torch.equal(ours, model.generate(**prompt))
            seconds = [seconds[0] + between - started, seconds[1] + time.perf_counter() - between]
        ratios.append(seconds[0] / seconds[1])
    measure = f"Time for {NEW_TOKENS} tokens of distilgpt2, with another of 10 tasks at each call / exported models"
    return {"Measure": measure, "Ratio": spread(ratios)}


@torch.no_grad()
def peak_while_serving(path: Path | None) -> float:
    torch.manual_seed(0)
    model, x = (
        minilm(2).eval(),
        {"input_ids": (ids := torch.randint(1000, (8, 16))), "attention_mask": torch.ones_like(ids)},
    )
    module = avalanche_ext.load(path, model) if path else None
    for task in range(SERVED_TASKS):
        module(x, task) if module else model(**x)
    return own_peak_megabytes()


def memory(path: Path) -> dict[str, str]:
    torch.manual_seed(0)
    samples = [
        {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": at}
        for at, ids in enumerate(torch.randint(1000, (2, 4)))
    ]
    with_random_adapters(minilm(2), samples, SERVED_TASKS, path)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        ours, plain = pool.map(peak_while_serving, [path, None], chunksize=1)
    measure = f"Peak memory with {SERVED_TASKS} tasks on MiniLM ({ours:.0f} MB) / with one model ({plain:.0f} MB)"
    return {"Measure": measure, "Ratio": f"{ours / plain:.2f}"}


def serving() -> None:
    with tempfile.TemporaryDirectory() as folder:
        record("customers-serving", [show(each(Path(folder, "state"))) for each in (generation, memory)], seeds=[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["loops", "serving"])
    parser.add_argument("--data", type=Path, default=Path("data"))
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    loops(arguments.data) if arguments.measure == "loops" else serving()

"""`protect`: a trained model learns new data. How much of the old does it keep, beside the usual remedies?

Every method takes the best of the same number of trials on validation data, under the first seed.
"""

import argparse
import copy
import csv
import math
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from peft import LoraConfig, OSFConfig, get_peft_model
from recording import record, show
from speed import EpochTimer, own_peak_megabytes
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from avalanche_ext import STIL, models
from avalanche_ext.experiments.tables import mean_and_deviation
from avalanche_ext.streams.papers import cifar100_tasks
from avalanche_ext.streams.sources import load

Pair = tuple[Tensor, Tensor]
PLAIN, LOWER, REPLAY, OSF = "Plain", "A lower rate", "Replay", "PEFT's OSF"
OURS, PROJECTION = "protect", "protect, imitation=0"
VIEWS: list[Callable[[Tensor], Tensor]] = [
    lambda x: -x,
    lambda x: x.rot90(1, (2, 3)),
    lambda x: x.flip(2),
    lambda x: 3 * (x - F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)),
    lambda x: x.roll((14, 14), (2, 3)),
]
WINNERS: dict[tuple[str, str], dict[str, Any]] = {}
FASHION = "Fashion-MNIST"
LANGUAGE_MODEL, LENGTH = "distilbert/distilgpt2", 32


@dataclass
class Problem:
    model: nn.Module
    old: Pair  # what the methods may keep of the old data. Only replay reads the labels.
    updates: list[Pair]
    batch: int
    epochs: int
    lora: LoraConfig | None
    osf_layers: list[str]
    score: Callable[[nn.Module, str], dict[str, float]]  # on "valid" or "test"
    bfloat16: bool = False  # for training's forward passes. Weights and scores stay in float32.

    def autocast(self) -> torch.autocast:
        return torch.autocast("cpu", torch.bfloat16, self.bfloat16)

    @property
    def is_text(self) -> bool:
        return not self.old[0].is_floating_point()


def plain_loop(
    problem: Problem, model: nn.Module, new: Pair, rate: float, old: Pair | None = None, is_careful: bool = False
) -> None:
    """Replay adds half a batch to each step, as imitation does. A careful loop keeps batch norm's old statistics."""
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], rate)
    for layer in model.train().modules():
        if is_careful and isinstance(layer, nn.BatchNorm2d):
            layer.eval()
    for _ in range(problem.epochs):
        for rows in torch.randperm(len(new[0])).split(problem.batch):
            optimizer.zero_grad()
            x, y = new[0][rows], new[1][rows]
            if old is not None:
                chosen = torch.randint(len(old[0]), (problem.batch // 2,))
                x, y = torch.cat([x, old[0][chosen]]), torch.cat([y, old[1][chosen]])
            with problem.autocast():
                loss = model(input_ids=x, labels=y).loss if problem.is_text else F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()


def adapted(problem: Problem) -> nn.Module:
    model = copy.deepcopy(problem.model)
    return model if problem.lora is None else get_peft_model(model, copy.deepcopy(problem.lora))


def protected(problem: Problem, rate: float, plugins: Any = None, **options: Any) -> STIL:
    model = adapted(problem)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], rate)
    criterion = None if problem.is_text else nn.CrossEntropyLoss()
    sizes = {"train_mb_size": problem.batch, "train_epochs": problem.epochs}
    strategy = STIL(
        model=model, optimizer=optimizer, criterion=criterion, evaluator=None, plugins=plugins, **sizes, **options
    )
    strategy.protect(problem.old[0])
    return strategy


def updated(problem: Problem, method: str, rate: float, **options: Any) -> nn.Module:
    if method in (OURS, PROJECTION):
        with problem.autocast():
            strategy = protected(problem, rate, **options, **({"imitation": 0} if method == PROJECTION else {}))
            for new in problem.updates:
                strategy.learn(TensorDataset(*new))
        return strategy.model
    model, old = (copy.deepcopy(problem.model) if method == OSF else adapted(problem)), problem.old
    for new in problem.updates:
        if method == OSF:
            model = get_peft_model(model, OSFConfig(target_modules=problem.osf_layers, effective_rank=options["rank"]))
        is_careful = method in (LOWER, OSF) or options.get("old_statistics", False)
        plain_loop(problem, model, new, rate, old if method == REPLAY else None, is_careful)
        model = model.merge_and_unload() if method == OSF else model
        old = tuple(torch.cat([kept, added[: len(problem.old[0])]]) for kept, added in zip(old, new, strict=True))
    return model


@cache
def classifier(data: str | None, name: str) -> tuple[nn.Module, dict[str, Pair]]:
    """Our small convolutional network, trained on Fashion-MNIST or on 20 classes of CIFAR-100."""
    task = cifar100_tasks(data, 1, 0, 20, False)[0] if name == "CIFAR-100" else load("fashion-mnist", data)
    torch.manual_seed(0)
    x, y = task.train.fetch(torch.randperm(len(task.train))[:14_000])
    test = task.test.fetch(torch.arange(min(4000, len(task.test))))
    splits = {"train": (x[2000:], y[2000:]), "valid": (x[:2000], y[:2000]), "test": tuple(test)}
    model = models.convnet(x.shape[1:], int(y.max()) + 1)
    schedule = Problem(model, splits["train"], [], 64, 4, None, [], lambda *_: {})
    for rate in (3e-3, 3e-4):
        plain_loop(schedule, model, splits["train"], rate)
    return model.eval(), splits


def images(data: str | None, name: str, has_adapter: bool, updates: int) -> Problem:
    model, splits = classifier(data, name)
    x, y = splits["train"]
    order = torch.randperm(len(x))
    old, new = order[:2000], order[2000:6000]

    @torch.no_grad()
    def score(model: nn.Module, split: str) -> dict[str, float]:
        def accuracy(view: Callable[[Tensor], Tensor]) -> float:
            logits = torch.cat([model.eval()(view(part)) for part in splits[split][0].split(250)])
            return 100 * float((logits.argmax(1) == splits[split][1]).float().mean())

        return {"Old %": accuracy(torch.clone), "New %": statistics.fmean(map(accuracy, VIEWS[:updates]))}

    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)}
    lora = LoraConfig(r=16, lora_alpha=16, target_modules=list(layers)) if has_adapter else None
    dense = [name for name, layer in layers.items() if isinstance(layer, nn.Linear)]
    return Problem(
        model, (x[old], y[old]), [(view(x[new]), y[new]) for view in VIEWS[:updates]], 64, 3, lora, dense, score
    )


@cache
def language_model() -> tuple[nn.Module, Any, Tensor]:
    """The model, with `nn.Linear` layers since OSF takes no others, its tokenizer, and 8,192 tokens that it wrote."""
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL),
        AutoTokenizer.from_pretrained(LANGUAGE_MODEL),
    )
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, Conv1D):
                setattr(parent, name, linear := nn.Linear(*layer.weight.shape))
                linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
    torch.manual_seed(0)
    start, lengths = torch.full((64, 1), tokenizer.bos_token_id), {"min_new_tokens": LENGTH, "max_new_tokens": LENGTH}
    write = partial(model.generate, start, attention_mask=torch.ones_like(start), do_sample=True, top_k=0, **lengths)
    return model, tokenizer, torch.cat([write(pad_token_id=tokenizer.eos_token_id)[:, 1:] for _ in range(4)])


def pieces(text: str, count: int) -> Tensor:
    every = torch.tensor(language_model()[1](text, verbose=False).input_ids).unfold(0, LENGTH, LENGTH)
    return every[torch.randperm(len(every), generator=torch.Generator().manual_seed(0))[:count]]


@cache
def wikitext(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    """Some of it, and the untouched model's log-probabilities."""
    tokens = pieces((folder / f"{split}.txt").read_text(encoding="utf-8")[:400_000], 48)
    with torch.no_grad():
        return tokens, language_model()[0](tokens).logits.log_softmax(-1)


def text(data: str, wiki: Path, domain: str, bfloat16: bool) -> Problem:
    if domain == "Banking":
        with Path(data, "clinc150.csv").open(encoding="utf-8", newline="") as file:
            source = "\n".join(row["text"] for row in csv.DictReader(file) if row["domain"] == "banking")
    else:
        source = Path(argparse.__file__).read_text(encoding="utf-8")
    model, _, written = language_model()
    new = dict(zip(("valid", "test", "train"), pieces(source, 512).tensor_split([64, 128]), strict=True))

    @torch.no_grad()
    def score(model: nn.Module, split: str) -> dict[str, float]:
        tokens, before = wikitext(wiki, split)
        after = model.eval()(tokens).logits.log_softmax(-1)
        divergence = float(F.kl_div(after, before, reduction="sum", log_target=True)) / tokens.numel()
        return {"KL on WikiText-2": divergence, "New loss": float(model(new[split], labels=new[split]).loss)}

    layers = ["c_attn", "c_fc"]
    lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=16, target_modules=layers)
    return Problem(model, (written, written), [(new["train"], new["train"])], 8, 1, lora, layers, score, bfloat16)


def grid(rates: list[float], **options: list[Any]) -> list[dict[str, Any]]:
    return [dict(zip(["rate", *options], values, strict=True)) for values in product(rates, *options.values())]


def image_trials(rate: float) -> dict[str, list[dict[str, Any]]]:
    usual = [rate, 3 * rate]
    return {
        PLAIN: grid([rate / 3, *usual, 10 * rate]),
        LOWER: grid([rate / 30, rate / 10, rate / 3, rate]),
        REPLAY: grid(usual, old_statistics=[False, True]),
        OSF: grid([0.001, 0.003], rank=[0.1, 0.5]),
        PROJECTION: grid(usual, energy=[0.7, 0.9]),
        OURS: grid(usual, imitation=[0.3, 1]),
    }


TEXT_TRIALS = {
    PLAIN: grid([0.001, 0.003]),
    LOWER: grid([0.0001, 0.0003]),
    REPLAY: grid([0.001, 0.003]),
    OSF: grid([0.0001, 0.0003], rank=[0.5]),
    OURS: grid([0.003], imitation=[0.3, 1]),
}


def merit(method: str, scores: dict[str, float]) -> float:
    """Plain fine-tuning is tuned for the new data alone, and the others for the sum of both measures."""
    sign, values = (1 if "New %" in scores else -1), list(scores.values())
    return sign * (values[1] if method == PLAIN else sum(values))


def compared(
    title: str, problem_of: Callable[[], Problem], trials: dict[str, list[dict[str, Any]]], seeds: list[int]
) -> list[dict[str, Any]]:
    def run(method: str, settings: dict[str, Any], seed: int) -> tuple[Problem, nn.Module, float]:
        torch.manual_seed(seed)
        problem, started = problem_of(), time.process_time()
        return problem, updated(problem, method, **settings), time.process_time() - started

    problem = problem_of()
    before = problem.score(copy.deepcopy(problem.model), "test")
    rows = [show({"Update": title, "Method": "Before", "Settings": "", **summary([before]), "Seconds": ""})]
    for method, candidates in trials.items():
        tried = [(settings, *run(method, settings, seeds[0])) for settings in candidates]
        if len(tried) > 1:
            merits = [merit(method, problem.score(model, "valid")) for _, problem, model, _ in tried]
            tried = [
                max(zip(tried, merits, strict=True), key=lambda each: -math.inf if math.isnan(each[1]) else each[1])[0]
            ]
        ((best, *first),) = tried
        runs = [first, *(run(method, best, seed) for seed in seeds[1:])]
        scores = summary([problem.score(model, "test") for problem, model, _ in runs])
        described = ", ".join(f"{key} {value:.2g}" for key, value in best.items() if not isinstance(value, bool))
        described += ", old statistics" * best.get("old_statistics", False)
        seconds = round(statistics.median(each[2] for each in runs))
        rows.append(show({"Update": title, "Method": method, "Settings": described, **scores, "Seconds": seconds}))
        WINNERS[title, method] = best
    return rows


def summary(scores: list[dict[str, float]]) -> dict[str, str]:
    return {key: mean_and_deviation([each[key] for each in scores], 1, 1 if "%" in key else 3) for key in scores[0]}


def step_and_peak(problem_of: Callable[[], Problem], method: str) -> tuple[float, float]:
    """The seconds of the steps, and the peak of a process of its own, in megabytes."""
    prepare()
    problem = problem_of()
    problem.epochs, problem.updates = 1, [tuple(part[: 16 * problem.batch] for part in problem.updates[0])]
    Path("/proc/self/clear_refs").write_text("5")  # The peak so far is that of setting the problem up.
    if method == PLAIN:
        model, started = adapted(problem), time.perf_counter()
        plain_loop(problem, model, problem.updates[0], 1e-4)
        return time.perf_counter() - started, own_peak_megabytes()
    protected(problem, 1e-4, [timer := EpochTimer()]).learn(TensorDataset(*problem.updates[0]))
    return timer.seconds, own_peak_megabytes()


def random_problem(name: str, has_adapter: bool) -> Problem:
    """Costs do not depend on the data."""
    if name == "distilgpt2":
        model, x = AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL), torch.randint(50_000, (128, LENGTH))
        lora = LoraConfig(task_type="CAUSAL_LM", r=16) if has_adapter else None
        return Problem(model, (x, x), [(x, x)], 8, 1, lora, [], lambda *_: {})
    data = torch.randn(512, 3, 64, 64), torch.randint(1000, (512,))
    return Problem(torchvision.models.resnet18(), data, [data], 32, 1, None, [], lambda *_: {})


def costs() -> list[dict[str, Any]]:
    rows = []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, has_adapter in (("ResNet-18", False), ("distilgpt2", True), ("distilgpt2", False)):
            jobs = [(partial(random_problem, name, has_adapter), method) for method in (PLAIN, OURS)]
            (plain_step, plain_peak), (step, peak) = pool.starmap(step_and_peak, jobs, chunksize=1)
            row = {"Model": name, "Trains": "LoRA" if has_adapter else "all weights"}
            ratios = {"Step / plain": round(step / plain_step, 2), "Peak memory / plain": round(peak / plain_peak, 2)}
            rows.append(show(row | ratios))
    return rows


def prepare() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["images", "text", "cost"])
    parser.add_argument("--data", help="a folder with Fashion-MNIST, CIFAR-100, clinc150.csv and wikitext-2/")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--bfloat16", action="store_true", help="train on text under autocast, for processors with it")
    arguments = parser.parse_args()
    prepare()
    data, seeds, rows = arguments.data, arguments.seeds, []
    if arguments.part == "images":
        for title, name, has_adapter in (
            ("All weights", FASHION, False),
            ("LoRA", FASHION, True),
            ("CIFAR-100", "CIFAR-100", False),
        ):
            trials = image_trials(0.003 if has_adapter else 0.001)
            trials = {method: each for method, each in trials.items() if method != OSF or not has_adapter}
            rows += compared(title, partial(images, data, name, has_adapter, 1), trials, seeds)
        single = {method: [best] for (title, method), best in WINNERS.items() if title == "All weights"}
        rows += compared("Five updates", partial(images, data, FASHION, False, 5), single, seeds)
    for domain in ("Banking", "Python") if arguments.part == "text" else ():
        problem_of = partial(text, data, Path(data, "wikitext-2"), domain, arguments.bfloat16)
        rows += compared(domain, problem_of, TEXT_TRIALS, seeds)
    if arguments.part == "cost":
        rows, seeds = costs(), [0]
    record(f"updates-{arguments.part}", rows, seeds=seeds, threads=1)


if __name__ == "__main__":
    main()

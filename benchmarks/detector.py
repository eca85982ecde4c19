"""How many truly similar pairs does the detector find, and how many false ones?

The threshold is chosen on FEMNIST streams, and the default is reported on MNIST streams.
"""

import argparse
import math
from dataclasses import replace

import torch
from recording import record, show
from torchvision.transforms.functional import rotate

from avalanche_ext import STIL, models
from avalanche_ext.core.seeding import generator
from avalanche_ext.methods.stil.detector import THRESHOLDS, SimilarTasks
from avalanche_ext.streams import femnist10
from avalanche_ext.streams.sources import load
from avalanche_ext.streams.tasks import Images, Task, make_benchmark

FAMILIES, VISITS, SAMPLES = 3, 3, 800
NOISE = 0.3  # in deviations of the pixels
CANDIDATES = [0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4]


def returning_stream(source: Images, kind: str, noise: float, scale: float, seed: int) -> tuple[list[Task], list[int]]:
    """Each family returns with new samples. Rotations are 45° apart."""
    draws = generator(seed, kind)
    families = (torch.randperm(FAMILIES * VISITS, generator=draws) % FAMILIES).tolist()
    tasks = []
    for family, indices in zip(families, torch.randperm(len(source), generator=draws).split(SAMPLES), strict=False):
        x, y = source.fetch(indices)
        if kind == "rotations":
            x = rotate(x, 45.0 * family, fill=float(x.min()))
        part = Images(scale * (x + noise * torch.randn(x.shape, generator=draws)), y)
        if kind == "permutations":
            part = replace(part, permutation=torch.randperm(784, generator=generator(seed, family)))
        tasks.append(Task(part, part))
    return tasks, families


def scored_pairs(source: Images, kind: str, noise: float, scale: float, seed: int) -> list[tuple[bool, float]]:
    """For each pair of tasks and each layer: are they of one family, and the distance that the rule thresholds."""
    tasks, families = returning_stream(source, kind, noise, scale, seed)
    torch.manual_seed(seed)
    network = models.mlp((1, 28, 28), 62)
    model = models.MultiHead(network[:-1], 100, 62)
    # With no threshold, the detector measures every pair in both models.
    options = {"similarity_threshold": math.inf, "transfer_head": False, "top_k": 0}
    options |= {"train_mb_size": 32, "eval_mb_size": 100, "train_epochs": 3}
    strategy = STIL(model=model, optimizer=torch.optim.Adam(model.parameters()), evaluator=None, **options)
    detector = strategy.method._parts.find(SimilarTasks)
    measured, measure = [], detector.distances
    detector.distances = lambda *arguments: measured.append(measure(*arguments)) or measured[-1]
    strategy.train(make_benchmark(tasks).train_stream)
    return [
        (families[task] == families[earlier], max(original[layer][earlier], learning[layer][earlier]))
        for task, (original, learning) in enumerate(zip(measured[::2], measured[1::2], strict=True), 1)
        for layer in strategy.similar_tasks(task)
        for earlier in range(task)
    ]


def rates(pairs: list[tuple[bool, float]], threshold: float) -> dict[str, float]:
    def share(truth: bool) -> float:
        called = [distance < threshold for same, distance in pairs if same == truth]
        return round(100 * sum(called) / len(called), 1)

    return {"Similar pairs found %": share(True), "False pairs %": share(False)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a folder with MNIST and femnist10.npz")
    data = parser.parse_args().data
    torch.set_num_threads(1)
    shards = [task.train for task in femnist10(data).parts]
    femnist = replace(shards[0], x=torch.cat([s.x for s in shards]), y=torch.cat([s.y for s in shards]))
    cases = [(kind, noise) for kind in ("permutations", "rotations") for noise in (0, NOISE)]

    calibration = [pair for case in cases for pair in scored_pairs(femnist, *case, 1, 100)]
    errors = {t: 100 - (r := rates(calibration, t))["Similar pairs found %"] + r["False pairs %"] for t in CANDIDATES}
    best = [threshold for threshold in CANDIDATES if math.isclose(errors[threshold], min(errors.values()))]
    print(f"Errors on FEMNIST by threshold: {errors}. The middle of the best is {best[len(best) // 2]}.")

    mnist, rows = load("mnist", data).train, []
    for kind, noise, scale in [*((*case, 1) for case in cases), ("rotations", NOISE, 1e-3), ("rotations", NOISE, 1e3)]:
        pairs = [pair for seed in range(2) for pair in scored_pairs(mnist, kind, noise, scale, seed)]
        stream = {"MNIST stream": kind, "Noise": noise, "Input scale": scale, "Pairs": len(pairs)}
        rows.append(show(stream | rates(pairs, THRESHOLDS["calibrated"])))
    record("detector", rows, seeds=[0, 1], threshold=THRESHOLDS["calibrated"], calibration_errors=errors)


if __name__ == "__main__":
    main()

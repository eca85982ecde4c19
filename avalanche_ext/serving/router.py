"""Which task does an input belong to? A linear discriminant on fixed features says, class by class."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal, NotRequired, TypedDict

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from avalanche_ext.core import features
from avalanche_ext.core.tree import Values
from avalanche_ext.inspection.nests import ABSENT_CLASS, Nest, logits_of, merge

# Scales down the discriminant's overconfident logits.
LOGIT_SCALE = 0.35
MAX_TASKS_RUN = 3
MIN_PROBABILITY = 0.08  # of any task but the likeliest, for its network to be run


class Features(TypedDict):
    kind: Literal["inputs", "patches", "network"]
    size: int
    filters: NotRequired[list[Tensor]]  # of patches
    layers: NotRequired[list[str]]  # network: where it is read,
    values: NotRequired[Values]  # and its tensors
    centre: NotRequired[Tensor]
    scale: NotRequired[Tensor]


class Columns(TypedDict):
    """One task's part of the discriminant."""

    classes: list[int]
    weights: Tensor
    biases: Tensor
    outputs: int  # the width of the task's logits, or 0 if they are no scores of its classes
    # Files of version 0.2 lack these three.
    margin: NotRequired[float]  # how far the network's top logit usually lies above the mean of the task's logits
    trust: NotRequired[float]  # what a logit of that height may add to the task's log-odds
    vote: NotRequired[float]  # and what it adds to a class's, among the task's own


def described(how: Features, x: Nest, embed: Callable[[], list[Tensor]]) -> Tensor:
    """The rows that the discriminant reads. `embed` runs the network."""
    with torch.no_grad():
        if how["kind"] == "patches":
            return features.pooled_patches(x, *how["filters"])
        raw = features.flattened(x) if how["kind"] == "inputs" else torch.cat(embed(), 1)
        return features.expanded((raw - how["centre"]) / how["scale"], how["size"])


def _with_network(routed: Tensor, said: Tensor, columns: Columns, trust: float, vote: float) -> Tensor:
    """One task's log-probabilities from the router, `routed`, once its network has `said` its logits.

    A network is less sure of another task's input, so it first moves the task's probability. Then that is shared out.
    How high the task's best class ends depends on the `trust` and `vote` that all tasks have, so that none is favoured.
    Which class that is depends on the task's own vote.
    """
    if "vote" not in columns:  # A task of version 0.2 goes on predicting as it did.
        agreed = (routed + said.log_softmax(1)).logsumexp(1, keepdim=True) + math.log(said.shape[1])
        return agreed + (said + routed.softmax(1).log1p()).log_softmax(1)
    sureness = (said - said.mean(1, keepdim=True)) / columns["margin"]
    # Being surer than usual does not count for the task, because inputs far from it can give huge logits.
    of_task = (routed + trust * sureness.clamp(max=1)).logsumexp(1, keepdim=True)
    of_best_class = of_task + (routed + vote * sureness).log_softmax(1).amax(1, keepdim=True)
    # A large vote decides the order of the classes, but must not make the network surer than it is by itself.
    votes = (routed + columns["vote"] * sureness) / max(1, columns["vote"] / columns["margin"])
    return of_best_class + votes - votes.amax(1, keepdim=True)


@dataclass(frozen=True, eq=False, repr=False)
class Router:
    features: Features
    columns: dict[int, Columns]  # by task, the latest last

    def tree(self) -> dict[str, Any]:
        return {declared.name: getattr(self, declared.name) for declared in fields(self)}

    def without(self, task: int) -> "Router | None":
        others = {other: columns for other, columns in self.columns.items() if other != task}
        return replace(self, columns=others) if others else None

    def evidence(self, rows: Tensor) -> Tensor:
        """Log-probabilities as (rows, tasks, a task's classes). Places that a task lacks are minus infinity."""
        weights, biases, _ = self._table
        scores = LOGIT_SCALE * torch.addmm(biases.flatten(), rows, weights.T)
        return scores.log_softmax(1).unflatten(1, biases.shape)

    def combine(self, evidence: Tensor, run: Callable[[Tensor, int], Nest]) -> Nest:
        """Log-probabilities of all classes, from the likeliest tasks' networks. `run(rows, task)` gives their outputs.

        Outputs that are no class scores cannot be mixed, so each row gets its likeliest task's.
        """
        tasks, by_task = list(self.columns), evidence.logsumexp(2)
        if not all(columns["outputs"] for columns in self.columns.values()):
            best = by_task.argmax(1)
            rows = {tasks[at]: (best == at).nonzero().flatten() for at in best.unique().tolist()}
            return merge([run(own, task) for task, own in rows.items()], list(rows.values()))
        weighed = [(columns["trust"], columns["vote"]) for columns in self.columns.values() if "vote" in columns]
        least = list(map(min, zip(*weighed, strict=True))) or [0, 0]
        scores, (places, is_run) = evidence.clone(), self._worth_running(evidence, least[0])
        for at in places[is_run].unique().tolist():
            own, columns = ((places == at) & is_run).any(1).nonzero().flatten(), self.columns[tasks[at]]
            said = logits_of(run(own, tasks[at]))[:, columns["classes"]].float()
            routed = evidence[own, at, : said.shape[1]]
            scores[own, at, : said.shape[1]] = _with_network(routed, said, columns, *least)
        return self.by_class(scores - scores.logsumexp((1, 2), keepdim=True))

    def _worth_running(self, evidence: Tensor, trust: float) -> tuple[Tensor, Tensor]:
        """Each row's likeliest tasks, and which of their networks could overturn the router's best class."""
        likeliest, places = evidence.logsumexp(2).topk(min(MAX_TASKS_RUN, len(self.columns)))
        is_likely = likeliest >= likeliest[:, :1].clamp(max=math.log(MIN_PROBABILITY))
        best, second = self.by_class(evidence).topk(2).values.split(1, dim=1)
        votes = evidence.new_tensor([columns.get("vote", math.inf) for columns in self.columns.values()])[places]
        return places, is_likely & (votes > 0) & (best - second < votes + trust)

    def by_class(self, scores: Tensor) -> Tensor:
        """A class that several tasks have gets the sum of their probabilities."""
        width, scores = max(columns["outputs"] for columns in self.columns.values()), scores.flatten(1)
        classes = self._table[2].flatten().expand_as(scores)
        blank = scores.new_full((len(scores), width), ABSENT_CLASS)
        largest = blank.scatter_reduce(1, classes, scores, "amax")
        shares = torch.zeros_like(blank).scatter_add_(1, classes, (scores - largest.gather(1, classes)).exp())
        return (largest + shares.log()).clamp_(min=ABSENT_CLASS)

    @cached_property
    def _table(self) -> tuple[Tensor, Tensor, Tensor]:
        every = list(self.columns.values())
        weights = pad_sequence([columns["weights"] for columns in every], True).flatten(0, 1)
        biases = pad_sequence([columns["biases"] for columns in every], True, -math.inf)
        classes = pad_sequence([torch.tensor(columns["classes"]) for columns in every], True)
        return weights, biases, classes.to(weights.device)

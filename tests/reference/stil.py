"""STIL's Algorithms 1 to 3 in plain PyTorch, from the paper's appendix.

The appendix only cites Eq. 6, 7, 9 and 10, so these four are written as docs/stil.md reads them.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment

from .network import batches, forward, representation, times


@dataclass
class Settings:
    epsilon: float
    threshold: float  # θ
    lr: float
    batch_size: int
    epochs: int


def wasserstein(a, b):
    """Squared. Between two samples of one size, the best transport pairs their rows off."""
    cost = torch.cdist(a.flatten(1).double(), b.flatten(1).double()).square()
    return cost[linear_sum_assignment(cost)].mean()


def distances(weights, head, samples):
    """Eq. 10: by layer, the last task's distance from each earlier task, as a share of all these distances."""
    *earlier, new = (forward(weights, head, x)[1] for x in samples)
    found = torch.tensor([[wasserstein(new[i], old[i]) for old in earlier] for i in range(len(weights))])
    return found / found.sum(1, keepdim=True)


def similar_tasks(original, learning, head, samples, threshold):
    """Algorithm 1: by layer, the earlier tasks that pass line 14."""
    before, now = distances(original, head, samples), distances(learning, head, samples)
    is_similar = (now < before) & ((now - before).abs() < threshold)
    return [row.nonzero().flatten().tolist() for row in is_similar]


def new_bases(R, B, epsilon):
    """Algorithm 2. `R` has a representation in each row. For the first task B is empty, and Eq. 20 is Eq. 18."""
    R, B = R.double(), B.double()
    inside = R @ B @ B.T
    _, values, vectors = torch.linalg.svd(R - inside, full_matrices=False)  # Eq. 17 and 19
    held = inside.square().sum()
    k = next(k for k in range(len(values) + 1) if held + values[:k].square().sum() >= epsilon * R.square().sum())
    return vectors[:k].T.float()


def similarity_loss(weight, B, similar_bases):
    """The second term of Eq. 9, at one layer."""
    rows = weight.flatten(1)
    cosines = [F.cosine_similarity(rows @ B @ B.T, rows @ b @ b.T).mean() for b in similar_bases]
    return torch.stack([-((1 + cosine) / 2).log() for cosine in cosines]).mean()


def learn(original, first_head, tasks, given):
    """Algorithm 3. After each task, yields the weights, the task's head, its similar tasks, its losses and B."""
    layers, W, samples = range(len(original)), list(original), []
    bases = [[] for _ in layers]  # by layer, b of each task
    B = [torch.zeros(weight[0].numel(), 0) for weight in W]
    for t, (task_x, task_y) in enumerate(tasks):
        samples.append(task_x)  # line 2
        # Line 6 gives the task its own subspace of the weights. The rest is frozen, and the layer uses their sum.
        frozen = [times(W[i], B[i] @ B[i].T) for i in layers]
        own, head, losses = [W[i] - frozen[i] for i in layers], first_head, []
        similar = similar_tasks(original, W, head, samples, given.threshold) if t > 0 else [[] for _ in layers]
        for x, y in batches(task_x, task_y, given.batch_size, given.epochs):
            W = [(frozen[i] + own[i]).requires_grad_() for i in layers]
            head = [part.clone().requires_grad_() for part in head]
            loss = F.cross_entropy(forward(W, head, x)[0], y)  # lines 4 and 9
            for i in layers:
                if similar_bases := [bases[i][j] for j in similar[i]]:  # line 11
                    loss = loss + similarity_loss(W[i], B[i], similar_bases)
            loss.backward()
            losses.append(loss.item())
            head = [part.detach() - given.lr * part.grad for part in head]
            for i in layers:
                gradient = W[i].grad - times(W[i].grad, B[i] @ B[i].T)  # Eq. 6
                own[i] = own[i] - given.lr * gradient  # Eq. 7
        W = [frozen[i] + own[i] for i in layers]
        _, inputs = forward(W, head, task_x)
        for i in layers:  # line 15
            bases[i].append(new_bases(representation(W[i], inputs[i]), B[i], given.epsilon))
            B[i] = torch.cat(bases[i], dim=1)  # Eq. 21
        # A basis is unique only up to a rotation, so its projection stands for it.
        yield {"weights": W, "head": head, "similar": similar, "losses": losses, "bases": [b @ b.T for b in B]}

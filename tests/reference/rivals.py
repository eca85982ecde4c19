"""TRGP, CUBER, SGP, DFGP and SupSup in plain PyTorch, under SGD.

Each function yields, after each task, the shared weights and the weights and the head that the task predicts with.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from .network import batches, forward, representation, times


@dataclass
class Settings:
    epsilon: float  # the energy that is protected
    lr: float
    batch_size: int
    epochs: int
    alpha: float  # SGP
    rho: float  # DFGP
    gamma: float
    mixup_weight: float
    min_projection: float  # TRGP
    penalty: float  # CUBER
    density: float  # SupSup
    score_lr: float


def leaves(tensors):
    return [tensor.detach().clone().requires_grad_() for tensor in tensors]


def loss_of(weights, head, x, y):
    return F.cross_entropy(forward(weights, head, x)[0], y)


def descend(tensors, gradients, lr):
    return [(tensor - lr * gradient).detach() for tensor, gradient in zip(tensors, gradients, strict=True)]


def inputs_of(weights, head, x):
    return [representation(W, inputs).double() for W, inputs in zip(weights, forward(weights, head, x)[1], strict=True)]


def no_bases(weights):
    return [torch.zeros(W[0].numel(), 0, dtype=torch.float64) for W in weights]


def grown(R, M, epsilon):
    """GPM's rule: M, and the fewest new directions with which it holds the share ε of R."""
    _, values, vectors = torch.linalg.svd(R - R @ M @ M.T, full_matrices=False)
    held = (R @ M).square().sum() + F.pad(values.square().cumsum(0), (1, 0))
    return torch.cat([M, vectors[: int((held < epsilon * R.square().sum()).sum())].T], dim=1)


def sgp(weights, first_head, tasks, given):
    M, importance = no_bases(weights), [torch.zeros(0) for _ in weights]
    for x, y in tasks:
        head = first_head
        for batch in batches(x, y, given.batch_size, given.epochs):
            W, head = leaves(weights), leaves(head)
            loss_of(W, head, *batch).backward()
            scaled = [
                w.grad - times(w.grad, (B * each @ B.T).float()) for w, B, each in zip(W, M, importance, strict=True)
            ]
            weights, head = descend(W, scaled, given.lr), descend(head, [part.grad for part in head], given.lr)
        for i, R in enumerate(inputs_of(weights, head, x)):
            M[i] = grown(R, M[i], given.epsilon)
            sigma = (R @ M[i]).norm(dim=0)
            new = (given.alpha + 1) * sigma / (given.alpha * sigma + sigma.max())
            importance[i] = (new + F.pad(importance[i], (0, len(new) - len(importance[i])))).clamp(max=1)
        yield {"weights": weights, "own": weights, "head": head}


def dfgp(weights, first_head, tasks, given):
    def gradients(tensors, x, y):
        *W, head_weight, head_bias = tensors = leaves(tensors)
        mixed, head = given.gamma * x + (1 - given.gamma) * x.roll(1, 0), [head_weight, head_bias]
        on_mixed = given.gamma * loss_of(W, head, mixed, y) + (1 - given.gamma) * loss_of(W, head, mixed, y.roll(1, 0))
        return torch.autograd.grad(loss_of(W, head, x, y) + given.mixup_weight * on_mixed, tensors)

    M = no_bases(weights)
    for x, y in tasks:
        tensors = [*weights, *first_head]
        for batch in batches(x, y, given.batch_size, given.epochs):
            uphill = gradients(tensors, *batch)
            worst = descend(tensors, uphill, -given.rho / torch.cat([part.flatten() for part in uphill]).norm())
            found = gradients(worst, *batch)
            projected = [each - times(each, (B @ B.T).float()) for each, B in zip(found, M, strict=False)]
            tensors = descend(tensors, [*projected, *found[-2:]], given.lr)
        weights, head = tensors[:-2], tensors[-2:]
        M = [grown(R, B, given.epsilon) for R, B in zip(inputs_of(weights, head, x), M, strict=True)]
        yield {"weights": weights, "own": weights, "head": head}


def subspace(R, M, epsilon):
    """TRGP's rule. Returns the grown M, and which of its columns are the task's."""
    candidates = torch.cat([M, torch.linalg.svd(R - R @ M @ M.T, full_matrices=False)[2].T], dim=1)
    old = M.shape[1]
    energies = torch.cat([(R @ M).square().sum(0), torch.linalg.svdvals(R - R @ M @ M.T).square()])
    ranked, order = energies.sort(descending=True)
    chosen = sorted(order[: int((ranked.cumsum(0) < epsilon * R.square().sum()).sum()) + 1].tolist())
    return candidates[:, : max(old, chosen[-1] + 1)], chosen


def trgp(weights, first_head, tasks, given, opens=False):
    layers, M, subspaces, last_gradients = range(len(weights)), no_bases(weights), [], []

    def gradient(weights, head, x, y):
        return torch.autograd.grad(loss_of(W := leaves(weights), head, x, y), W)

    def basis(i, columns):
        return M[i][:, columns].float()

    def effective(W, Q):
        scaled = [[(basis(i, subspaces[j][i]), q) for j, q in Q[i].items()] for i in layers]
        return [W[i] + sum(times(W[i], B @ (q - torch.eye(len(q))) @ B.T) for B, q in scaled[i]) for i in layers]

    for t, (x, y) in enumerate(tasks):
        head, before, first, Q, opened, closed = first_head, weights, gradient(weights, first_head, x, y), [], [], []
        for i in layers:
            norms = {j: (first[i].flatten(1) @ basis(i, subspaces[j][i])).norm() for j in range(t)}
            region = [j for j in sorted(norms, key=norms.get)[-2:] if norms[j] > given.min_projection * first[i].norm()]
            Q.append({j: torch.eye(len(subspaces[j][i])) for j in region})
            opened.append([j for j in region if opens and (first[i] * last_gradients[j][i]).sum() > 0])
            closed.append(sorted({column for j in range(t) if j not in opened[i] for column in subspaces[j][i]}))
        for batch in batches(x, y, given.batch_size, given.epochs):
            W, head, Q = leaves(weights), leaves(head), [dict(zip(q, leaves(q.values()), strict=True)) for q in Q]
            moved = [
                (W[i] - before[i]).flatten(1) @ basis(i, [c for c in subspaces[j][i] if c not in closed[i]])
                for i in layers
                for j in opened[i]
            ]
            (loss_of(effective(W, Q), head, *batch) + given.penalty * sum(each.norm() for each in moved)).backward()
            projected = [W[i].grad - times(W[i].grad, basis(i, closed[i]) @ basis(i, closed[i]).T) for i in layers]
            weights, head = descend(W, projected, given.lr), descend(head, [part.grad for part in head], given.lr)
            Q = [{j: (q - given.lr * q.grad).detach() for j, q in each.items()} for each in Q]
        own = effective(weights, Q)
        M, columns = zip(
            *(subspace(R, B, given.epsilon) for R, B in zip(inputs_of(own, head, x), M, strict=True)), strict=True
        )
        subspaces.append(columns)
        last_gradients.append(gradient(own, head, x, y))
        yield {"weights": weights, "own": own, "head": head}


def cuber(weights, first_head, tasks, given):
    return trgp(weights, first_head, tasks, given, opens=True)


def supsup(weights, first_head, tasks, given, first_scores):
    def top(scores):
        return (scores >= scores.flatten().sort().values[-round(given.density * scores.numel())]).float()

    fixed = [W.sign() * (2 / W[0].numel()) ** 0.5 for W in weights]
    for x, y in tasks:
        head, scores = first_head, leaves(first_scores(W, None) for W in fixed)
        optimizer = torch.optim.Adam(scores, given.score_lr)
        for batch in batches(x, y, given.batch_size, given.epochs):
            optimizer.zero_grad()
            masks, head = [top(S) + (S - S.detach()) for S in scores], leaves(head)
            loss_of([W * mask for W, mask in zip(fixed, masks, strict=True)], head, *batch).backward()
            optimizer.step()
            head = descend(head, [part.grad for part in head], given.lr)
            for S in scores:
                S.data.abs_()
        yield {"weights": [], "own": [W * top(S) for W, S in zip(fixed, scores, strict=True)], "head": head}

"""OSN's Algorithm 1 (Hu et al., 2024) in plain PyTorch.

Eq. 1 does not say how a mask is found. As in WSN, which the paper builds on, each weight has a score that learns by
the straight-through gradient, and the mask is the top c. M is the union of the earlier tasks' masks.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from .network import batches, forward, representation, times


@dataclass
class Settings:
    c: float
    k: float
    rho: float
    gamma: float
    epsilon: float
    lr: float
    score_lr: float
    batch_size: int
    epochs: int


def top(values, count):
    mask = torch.zeros(values.numel())
    mask[values.flatten().argsort(descending=True)[:count]] = 1
    return mask.reshape(values.shape)


def prune(scores, c):
    """Eq. 1."""
    return [top(score.abs(), round(c * score.numel())) for score in scores]


def masked(theta, masks):
    return [weight * mask for weight, mask in zip(theta, masks, strict=True)]


def gradients(theta, masks, head, x, y, gamma=None):
    """Of the loss, by each masked weight and by the head. With `gamma`, Eq. 9's mixed samples count too."""
    weights = [weight.requires_grad_() for weight in masked(theta, masks)]
    head = [part.clone().requires_grad_() for part in head]
    loss = F.cross_entropy(forward(weights, head, x)[0], y)
    if gamma is not None:
        labels = F.one_hot(y, len(head[1])).float()
        mixed_x = gamma * x + (1 - gamma) * x.roll(1, 0)
        mixed_y = gamma * labels + (1 - gamma) * labels.roll(1, 0)
        loss = loss + F.cross_entropy(forward(weights, head, mixed_x)[0], mixed_y)
    found = torch.autograd.grad(loss, [*weights, *head])
    return found[: len(theta)], found[len(theta) :]


def sharpness_aware_gradients(theta, masks, head, x, y, given):
    """Eq. 8. To first order, the worst δ is the gradient, scaled to the length ρ."""
    by_weight, by_head = gradients(theta, masks, head, x, y, given.gamma)
    by_theta = masked(by_weight, masks)
    scale = given.rho / torch.cat([gradient.flatten() for gradient in (*by_theta, *by_head)]).norm()
    theta = [weight + scale * gradient for weight, gradient in zip(theta, by_theta, strict=True)]
    head = [part + scale * gradient for part, gradient in zip(head, by_head, strict=True)]
    return gradients(theta, masks, head, x, y, given.gamma)


def partition(weight, gradient, used, k):
    """Eq. 3: m is the most important k of the weights in use."""
    importance = weight.abs() + gradient.abs()
    return top(importance.masked_fill(used == 0, -torch.inf), round(k * int(used.sum())))


def projection(features, epsilon):
    """Eq. 10 to 12. The rows of `features` are X̄, and U₂ has the singular vectors of its smallest singular values."""
    _, values, vectors = torch.linalg.svd(features.double())
    kept = next(n for n in range(len(values) + 1) if values[n:].norm() <= (1 - epsilon) * features.norm())
    return (vectors[kept:].T @ vectors[kept:]).float()


def learn(theta, first_head, tasks, first_scores, given):
    """After each task, yields θ, the task's head and masks, and P. `first_scores(weight, last_mask)` draws scores."""
    layers, theta = range(len(theta)), list(theta)
    used, masks, features = [torch.zeros_like(weight) for weight in theta], [None] * len(theta), [[] for _ in theta]
    shared, P = list(used), [torch.eye(weight[0].numel()) for weight in theta]
    for t, (task_x, task_y) in enumerate(tasks):
        head, scores = first_head, [first_scores(theta[i], masks[i]) for i in layers]
        score_optimizer, masks = torch.optim.Adam(scores, given.score_lr), prune(scores, given.c)
        if t > 0:
            by_weight, _ = gradients(theta, masks, head, task_x, task_y)
            shared = [partition(theta[i], by_weight[i], used[i], given.k) for i in layers]
        for x, y in batches(task_x, task_y, given.batch_size, given.epochs):
            if t == 0:  # line 5
                by_weight, by_head = gradients(theta, masks, head, x, y)
            else:  # line 7
                by_weight, by_head = sharpness_aware_gradients(theta, masks, head, x, y, given)
            head = [part - given.lr * gradient for part, gradient in zip(head, by_head, strict=True)]
            for i, gradient in enumerate(masked(by_weight, masks)):
                theta[i] = theta[i] - given.lr * times(gradient * shared[i], P[i])  # Eq. 6
                theta[i] = theta[i] - given.lr * gradient * (1 - used[i])  # Eq. 2 and 7
                scores[i].grad = by_weight[i] * theta[i] * scores[i].sign()
            score_optimizer.step()
            masks = prune(scores, given.c)
        _, inputs = forward(masked(theta, masks), head, task_x)
        for i in layers:
            used[i] = used[i].maximum(masks[i])
            features[i].append(representation(theta[i], inputs[i]))
            P[i] = projection(torch.cat(features[i]), given.epsilon)
        yield {"weights": list(theta), "head": head, "masks": masks, "projections": list(P)}

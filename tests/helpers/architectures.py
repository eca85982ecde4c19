"""Bodies that cover the layer types of the promise. Each entry gives (body, input shape); all return 16 features."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Oddities(nn.Module):
    """Tied weights, a layer called twice, a weight used directly, bare tensors and a replaced buffer."""

    def __init__(self):
        super().__init__()
        self.first, self.twice, self.tied, self.direct = (nn.Linear(n, 16) for n in (12, 16, 16, 16))
        self.tied.weight = self.twice.weight
        self.frozen = nn.Linear(16, 16).requires_grad_(False)
        self.gain, self.mixing = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.randn(16, 16) / 4)
        self.register_buffer("average", torch.zeros(16), persistent=False)

    def forward(self, x):
        h = self.first(x)
        if self.training:
            self.average = 0.9 * self.average + 0.1 * h.detach().mean(0)
        h = h - self.average
        h = h + self.twice(self.twice(h).tanh()) + self.tied(h).tanh() + self.frozen(h).tanh()
        return self.gain * h + (h @ self.mixing + h @ self.direct.weight).tanh()


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embedding, self.layer = nn.Embedding(30, 8, max_norm=2.5), kind(8, 8, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.layer(self.embedding(x))[0].mean(1)


class Transformer(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.embedding, self.position = nn.Embedding(30, 16), nn.Parameter(torch.zeros(6, 16))
        self.block, self.batch_first = nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first), batch_first

    def forward(self, x):
        h = self.embedding(x) + self.position
        return self.block(h).mean(1) if self.batch_first else self.block(h.transpose(0, 1)).mean(0)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Unknown(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(16, 12) / 3)

    def forward(self, x):
        return torch.einsum("oi,ni->no", self.kernel, x).tanh()


def _flat(*layers, shape):
    features = nn.Sequential(*layers, nn.Flatten()).eval()(torch.zeros(2, *shape)).shape[1]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, 16), nn.ReLU()).train(), shape


BODIES = {
    "norms": lambda: _flat(
        nn.Linear(12, 24), nn.BatchNorm1d(24, momentum=None), nn.PReLU(), nn.LayerNorm(24), nn.RMSNorm(24), shape=(12,)
    ),
    "conv1d": lambda: _flat(
        nn.Conv1d(2, 6, 3, padding="same", dilation=2),
        nn.InstanceNorm1d(6, affine=True, track_running_stats=True),
        shape=(2, 9),
    ),
    "conv2d": lambda: _flat(
        nn.Conv2d(2, 8, 3, 2, 1, groups=2, padding_mode="reflect"),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.ConvTranspose2d(8, 4, 2),
        shape=(2, 6, 6),
    ),
    "conv3d": lambda: _flat(nn.Conv3d(1, 4, 2), nn.GroupNorm(2, 4), nn.ReLU(), shape=(1, 3, 3, 3)),
    "parametrized": lambda: _flat(
        nn.utils.parametrizations.weight_norm(nn.Linear(12, 24)),
        nn.ReLU(),
        nn.utils.parametrizations.spectral_norm(nn.Linear(24, 24)),
        shape=(12,),
    ),
    "checkpointed": lambda: (Checkpointed(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 16)), (12,)),
    "oddities": lambda: (Oddities(), (12,)),
    "unknown": lambda: (Unknown(), (12,)),
    "lstm": lambda: (Recurrent(nn.LSTM), "tokens"),
    "gru": lambda: (Recurrent(nn.GRU), "tokens"),
    "transformer": lambda: (Transformer(True), "tokens"),
    "sequence-first": lambda: (Transformer(False), "tokens"),
}

OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.05, momentum=0.9, weight_decay=0.01, nesterov=True),
    "adam": lambda p: torch.optim.Adam(p, 0.01, weight_decay=0.01, fused=True),
    "adamw": lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0.1),
    "rmsprop": lambda p: torch.optim.RMSprop(p, 0.003, momentum=0.5),
    "adagrad": lambda p: torch.optim.Adagrad(p, 0.05),
    "adafactor": lambda p: torch.optim.Adafactor(p, 0.05),
    "asgd": lambda p: torch.optim.ASGD(p, 0.05),
    "groups": lambda p: torch.optim.SGD([{"params": (q := list(p))[:1], "lr": 0.01}, {"params": q[1:]}], 0.05, 0.9),
}

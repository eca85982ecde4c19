"""Each rival computes what its plain reference does, and no longer does if one equation is broken."""

import inspect
from functools import cache

import pytest

from tests.helpers import blobs
from tests.reference import package, rivals
from tests.reference.test_references import SHAPES, assert_same, model_of

METHODS = ("trgp", "cuber", "sgp", "dfgp", "supsup")
SETTINGS = rivals.Settings(
    epsilon=0.85,
    lr=0.05,
    batch_size=16,
    epochs=2,
    alpha=2,
    rho=0.3,
    gamma=0.7,
    mixup_weight=0.5,
    min_projection=0.7,
    penalty=0.05,
    density=0.5,
    score_lr=0.01,
)


def tasks_of(network):
    return [blobs(seed, 48, SHAPES[network]) for seed in range(5)]


@cache
def from_package(method, network):
    with pytest.MonkeyPatch.context() as monkeypatch:
        return list(package.rival(method, model_of(network), tasks_of(network), SETTINGS, monkeypatch))


def from_reference(method, network, names):
    *weights, head_weight, head_bias = (parameter.detach() for parameter in model_of(network).parameters())
    draws = [package.first_scores(SETTINGS.density)] * (method == "supsup")
    return list(names[method](weights, [head_weight, head_bias], tasks_of(network), SETTINGS, *draws))


@pytest.mark.parametrize("network", SHAPES)
@pytest.mark.parametrize("method", METHODS)
def test_the_package_gives_the_references_weights(method, network):
    assert_same(from_package(method, network), from_reference(method, network, vars(rivals)))


BROKEN = {
    "sgp closes whole directions": ("B * each @ B.T", "B @ B.T"),
    "sgp importance": ("given.alpha * sigma + sigma.max()", "given.alpha * sigma + sigma.mean()"),
    "sgp forgets importances": ("new + F.pad(", "new + 0 * F.pad("),
    "sgp without the cap": (".clamp(max=1)", ""),
    "dfgp downhill": ("-given.rho /", "given.rho /"),
    "dfgp without mixing": ("(1 - given.gamma) * x.roll(1, 0)", "(1 - given.gamma) * x"),
    "dfgp unprojected": ("each - times(each, (B @ B.T).float())", "each"),
    "trgp without scaling": ("given.lr * q.grad", "0"),
    "trgp without the threshold": ("given.min_projection *", "0 *"),
    "trgp with one task": ("key=norms.get)[-2:]", "key=norms.get)[-1:]"),
    "trgp with all old directions": ("chosen[-1] + 1)], chosen", "chosen[-1] + 1)], sorted({*range(old), *chosen})"),
    "cuber never opens": ("opens=True", "opens=False"),
    "cuber opens on disagreement": (".sum() > 0]", ".sum() < 0]"),
    "cuber without the penalty": ("given.penalty *", "0 *"),
    "supsup keeps the sizes": ("W.sign() * (2 / W[0].numel()) ** 0.5", "W"),
    "supsup learns no mask": ("optimizer.step()", "pass"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_the_comparison_notices_a_broken_equation(name):
    (right, wrong), method = BROKEN[name], name.split()[0]
    source, broken = inspect.getsource(rivals), dict(vars(rivals))
    assert source.count(right) == 1
    exec(source.replace(right, wrong), broken)
    ours, plain = from_package(method, "mlp"), from_reference(method, "mlp", broken)
    with pytest.raises(AssertionError):
        assert_same(ours, plain)

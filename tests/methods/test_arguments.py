"""A method's strategy, its plugin, its docstring and the command line all know the same arguments."""

import inspect
import re
from dataclasses import dataclass, fields

import pytest

from avalanche_ext import OSN, ContinualStrategy
from avalanche_ext.experiments import catalog
from avalanche_ext.hosts.strategy import CommonArguments
from avalanche_ext.plugins import OSNPlugin
from tests.helpers import ALL, build


def defaults(strategy):
    named = inspect.signature(strategy).parameters.values()
    return {parameter.name: parameter.default for parameter in named if parameter.kind == parameter.KEYWORD_ONLY}


@pytest.mark.parametrize("kind", ALL)
def test_a_strategy_has_its_plugins_arguments_and_defaults_and_says_what_each_means(kind):
    common = {
        name: default
        for name, default in defaults(ContinualStrategy).items()
        if name in CommonArguments.__annotations__
    }
    of_plugin = {field.name: field.default for field in fields(kind.plugin_type)}
    assert defaults(kind) | common == of_plugin | {"seed": None, "plugins": None, "eval_mb_size": None}
    assert set(re.findall(r":param (\w+): \w", kind.__doc__)) == {*of_plugin, "seed"}
    assert all(name in kind.__doc__ for name in CommonArguments.__annotations__)


@pytest.mark.parametrize("name", ["stil", "osn", "stil+", "osn+", "gpm", "wsn"])
def test_the_command_line_knows_every_argument(name):
    assert sorted(catalog.STRATEGIES[name].options) == sorted(catalog.default_options(name))


def test_a_subclass_takes_the_arguments_and_defaults_of_its_own_plugin():
    @dataclass(kw_only=True)
    class SparsePlugin(OSNPlugin):
        density: float = 0.1
        label: str = ""

    class Sparse(OSN):
        plugin_type = SparsePlugin

    method = build(Sparse, label="mine", rho=0.5).method
    assert (method.density, method.label, method.rho) == (0.1, "mine", 0.5)
    with pytest.raises(TypeError, match="unexpected keyword argument: densty"):
        build(OSN, densty=0.1)

"""A method's arguments are declared once, and its strategy, its plugin and its docstring all have them."""

import inspect
import re
from dataclasses import dataclass, fields

import pytest

from avalanche_ext import OSN, ContinualStrategy
from avalanche_ext.plugins import OSNPlugin
from tests.helpers import ALL, build


@pytest.mark.parametrize("kind", ALL)
def test_a_strategy_has_its_plugins_arguments_and_defaults_and_says_what_each_means(kind):
    named = inspect.signature(kind).parameters.values()
    of_plugin = {field.name: field.default for field in fields(kind.plugin_type)}
    assert {each.name: each.default for each in named if each.kind == each.KEYWORD_ONLY} == of_plugin
    assert set(re.findall(r":param (\w+): \w", kind.__doc__)) == {*of_plugin, "seed"}
    assert build(kind, router_size=7).router_size == 7


@pytest.mark.parametrize("base", [OSN, ContinualStrategy])
def test_a_subclass_with_a_constructor_of_its_own_gets_the_plugin_that_it_names(base):
    class OwnPlugin(OSNPlugin):
        pass

    class Own(base):
        plugin_type = OwnPlugin

        def __init__(self, extra=1, **kwargs):
            super().__init__(**kwargs)

    method = build(Own, extra=2, router_size=7).method
    assert (type(method), method.router_size) == (OwnPlugin, 7)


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

import sympy

from mla_fx.algebra.reads import Space


class NoFacts:
    equal_sizes = ()


def test_sizes_of_one_name_in_two_graphs_keep_their_own_axes():
    size, number = sympy.Symbol("s0", integer=True, positive=True), sympy.Symbol("s0", integer=True)
    axes = [Space(NoFacts()).axis("key", extent) for extent in (size, number, size)]
    assert [axis.extent for axis in axes] == [size, number, size]

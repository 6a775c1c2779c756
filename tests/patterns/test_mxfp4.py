"""The dequantization check alone, as a quantized cache uses it."""

import pytest
from torch.fx.experimental.proxy_tensor import make_fx

from mla_fx import torch_internals
from mla_fx.algebra.facts import Facts
from mla_fx.algebra.reads import Read, Refusal, Space, position_in
from mla_fx.patterns import mxfp4
from tests.linear_cases import packed
from tests.linear_graphs import dequantize


def check_columns(start, count, mode="fake"):
    """Of a cache [batch, length, 576]. Returns the axes of the first two, and the match."""

    def cache(codes, scales):
        return dequantize(codes, scales).bfloat16()

    graph = make_fx(cache, torch_internals.decompositions(), mode)(*packed(3, 7, 576)).graph
    space, node = Space(Facts(graph)), graph.output_node().args[0]

    def attempt():
        batch, key, _ = space.whole(node).index
        k = space.axis("k", count)
        return batch, key, mxfp4.dequantization(space, Read(node, (batch, key, start + k)), k)

    return space.solve(attempt)


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
@pytest.mark.parametrize("start, count", [(0, 512), (512, 64), (544, 32)])
def test_part_of_each_row(start, count, mode):
    batch, key, found = check_columns(start, count, mode)
    assert (found.codes.node.name, found.scales.node.name) == ("codes_1", "scales_1")
    assert found.codes.index == (batch, key, start // 2 + position_in(found.code_axes))
    assert found.scales.index == (batch, key, start // 32 + position_in(found.scale_axes))
    assert found.code_table is None
    assert key.extent.is_number == (mode == "fake")


@pytest.mark.parametrize("start, count", [(16, 64), (1, 64), (0, 48)])
def test_a_part_that_cuts_a_block_is_refused(start, count):
    with pytest.raises(Refusal, match="32"):
        check_columns(start, count)


def test_equal_code_is_evaluated_once():
    mxfp4._difference.cache_clear()
    check_columns(0, 512)
    check_columns(512, 64)
    assert mxfp4._difference.cache_info().misses == 1

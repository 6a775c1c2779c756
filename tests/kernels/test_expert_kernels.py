"""Routed products on the Triton kernels: in the interpreter on a CPU, and for real on a GPU."""

import pytest
import torch

from mla_fx.lowering.device import gpu
from mla_fx.lowering.experts_problem import describe
from mla_fx.lowering.triton import experts as executor
from mla_fx.ops.experts_call import ExpertLinearCall
from tests.expert_cases import operands, reference, with_features
from tests.kernels.test_linear_kernels import poison_the_allocator, usual_table, within_nan
from tests.linear_cases import BF16, FP16, FP32, TOLERANCE
from tests.numerics import relative_error

Plan = pytest.importorskip("mla_fx.lowering.triton.experts_launch").Plan


def routed(given, **more):
    poison_the_allocator(given["x"].device)
    return torch.ops.mla_fx.expert_linear(**given, **more, executor="triton")


def bound(given):
    return TOLERANCE[given["x"].dtype] * (2 if "routing_weights" in given else 1.2)


def assert_right(given):
    got = routed(given)
    assert got.dtype == given["x"].dtype and got.is_contiguous()
    assert relative_error(got, reference(**given)) < bound(given)


@pytest.mark.parametrize("weights", ["mxfp4", "nk", "kn"])
@pytest.mark.parametrize(
    "tokens, features, dtype",
    [
        (2, "interleaved negative", BF16),  # these rows fit one tile, and are not sorted
        (2, "picks sum", FP16),
        (11, "halves unbiased", BF16),
        (11, "picks interleaved sum negative", FP32),
        (45, "grouped halves", FP16),
    ],
    ids=str,
)
def test_against_float64(weights, tokens, features, dtype, device):
    assert_right(with_features(operands(tokens, 3, 3, 80, 160, weights, dtype, device), features))


@pytest.mark.parametrize("weights", ["nk", "kn"])
def test_plain_weights_of_any_size(weights, device):
    assert_right(with_features(operands(9, 3, 2, 22, 37, weights, device=device), "picks halves"))


@pytest.mark.parametrize("weights", ["mxfp4", "nk", "kn"])
@pytest.mark.parametrize("tokens", [1, 9, 40, 110, 700])
def test_every_tiling(weights, tokens, device):
    """Autotuning may choose any of them. K takes more steps than there are stages."""
    if device == "cpu" and (tokens, weights) not in ((9, "mxfp4"), (110, "kn")):
        pytest.skip("too slow in the interpreter")
    sizes = (tokens, 5, 2, 400, 3616) if device == "cuda" else (tokens, 2, 1, 48, 96)
    given = with_features(operands(*sizes, weights, device=device), "halves")
    call, want = ExpertLinearCall(**given), reference(**given)
    plan = Plan(describe(call), gpu(call.x.device), search=False)
    for tiling in {*plan.tilings(gluon=True), *plan.tilings(gluon=False)}:
        poison_the_allocator(device)
        assert relative_error(plan.launch(plan.prepare(tiling), call), want) < bound(given), tiling


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ["mxfp4", "kn"])
@pytest.mark.parametrize("tokens", [5, 200])
def test_the_kernels_of_other_gpus(weights, tokens, portable):
    assert_right(with_features(operands(tokens, 4, 2, 208, 2080, weights, device="cuda"), "halves"))


@pytest.mark.parametrize("tokens", [3, 40])
@pytest.mark.parametrize("expert", [0, 4])
def test_all_rows_on_one_expert_and_the_others_unread(tokens, expert, device):
    given = operands(tokens, 5, 2, 24, 64, device=device)
    given["experts"].fill_(expert)
    given["scales"][torch.arange(5) != expert] = 255
    assert reference(**given).isfinite().all()
    assert_right(given)


def test_the_routing_that_needs_the_most_tiles(device):
    """Each expert has one row more than a whole tile, and so have the rows without one."""
    given = operands(1, 7, 1, 8, 32, device=device)
    given["experts"] = torch.arange(8, device=device).repeat(17)
    given["x"] = torch.randn(8 * 17, 32, device=device).to(BF16)
    call = ExpertLinearCall(**given)
    plan = Plan(describe(call), gpu(call.x.device), search=False)
    got = plan.launch(plan.prepare(plan.tilings(gluon=False)[0]._replace(rows=16)), call)
    assert relative_error(got, reference(**given)) < TOLERANCE[BF16]


def test_more_rows_than_the_sort_reads_at_once(device):
    tokens = 5000 if device == "cuda" else 1100
    assert_right(operands(tokens, 70 if device == "cuda" else 3, 1, 8, 32, "nk", device=device))


def test_too_many_experts_to_sort(device, monkeypatch):
    monkeypatch.setattr("mla_fx.lowering.triton.experts_kernels.MOST_SORTED_EXPERTS", 2)
    assert_right(operands(37, 6, 1, 8, 64, device=device))


@pytest.mark.parametrize("weights", ["mxfp4", "nk"])
@pytest.mark.parametrize("tokens", [3, 20])
def test_an_expert_out_of_range_gives_zeros(weights, tokens, device):
    given = with_features(operands(tokens, 4, 2, 24, 64, weights, device=device), "interleaved")
    given["experts"][:3, 0] = torch.tensor([4, -5, 2**32 + 1])
    assert not routed(given)[:3, 0].any()
    assert_right(given)


def test_impossible_groups_are_clamped(device):
    given = operands(20, 5, 1, 8, 32, device=device) | {"experts": None}
    ends = torch.tensor([[-3, 9, 4, 2**40, 15], [0, 9, 9, 20, 20]], device=device)
    assert torch.equal(*(routed(given, group_ends=row) for row in ends))


LAYOUTS = {
    "off every boundary": lambda t: within_nan(t, 3, 2),
    "aligned slice": lambda t: within_nan(t, 16, 32),
    "transposed": lambda t: t.mT.contiguous().mT,
    "one repeated": lambda t: t[:1].expand_as(t),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("names", ["x experts bias", "weight routing_weights", "scales"])
def test_strides_and_alignment(layout, names, device):
    for weights in ["mxfp4", "nk"][: 1 + ("weight" in names)]:
        given = with_features(operands(9, 3, 2, 24, 96, weights, device=device), "picks sum")
        assert_right(given | {name: LAYOUTS[layout](given[name]) for name in names.split()})


def test_the_gate_keeps_nan_and_takes_large_numbers(device):
    given = operands(4, 2, 2, 16, 32, device=device)
    given["bias"][:, :4] = torch.tensor([torch.nan, -200, 200, 1])
    given["bias"][:, 11] = torch.nan
    for features in "halves", "interleaved":
        assert_right(with_features(given, features))


@pytest.mark.parametrize("tokens", [2, 70])
def test_a_code_table_and_float32_results(tokens, device):
    given = with_features(operands(tokens, 2, 2, 24, 96, device=device), "halves sum")
    given["code_table"] = usual_table((16,), device)
    for last in -6, 3:
        given["code_table"][-1] = last
        assert relative_error(routed(given, out_dtype=FP32), reference(**given)) < TOLERANCE[FP32]


def test_only_a_slow_layout_has_a_note():
    def notes(weight, **more):
        problem = describe(ExpertLinearCall(**given | {"weight": weight, **more}))
        return executor.notes(problem._replace(device=torch.device("cuda")))

    given = operands(4, 3, 2, 16, 64)
    plain = torch.zeros(3, 16, 128, dtype=BF16)
    assert notes(given["weight"]) == notes(plain[..., :64], scales=None) == ()
    assert notes(plain[..., :64].mT.contiguous().mT, scales=None) == ()
    assert "one value at a time" in notes(plain[..., ::2], scales=None)[0]


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ["mxfp4", "nk"])
@pytest.mark.parametrize("tokens", [1, 16, 300])
def test_a_replayed_layer_follows_new_routing_and_repeats_exactly(weights, tokens):
    """Each kernel starts while the one before it ends, and must wait for its result."""
    up = with_features(operands(tokens, 8, 4, 1024, 512, weights, device="cuda"), "halves")
    down = with_features(operands(tokens, 8, 4, 512, 512, weights, device="cuda"), "sum")

    def layer(synchronize):
        inner = torch.ops.mla_fx.expert_linear(**up)
        synchronize()
        return torch.ops.mla_fx.expert_linear(**down | {"x": inner, "experts": up["experts"]})

    layer(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(lambda: None)
    for experts in 8, 1, 3, 8:
        up["x"].normal_(std=0.05)
        up["experts"].random_(experts)
        graph.replay()
        assert out.isfinite().all() and torch.equal(out, layer(torch.cuda.synchronize))


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ["mxfp4", "kn"])
def test_experts_beyond_int32_are_not_copied(weights):
    given = operands(40, 9, 2, 64, 64, weights, device="cuda")
    near = given["weight"]
    pool = torch.empty(9 * 2**29, dtype=near.dtype, device="cuda")
    given["weight"] = pool.as_strided(near.shape, (2**29, *near.stride()[1:])).copy_(near)
    assert_right(given)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = torch.ops.mla_fx.expert_linear(**given)
    assert torch.cuda.max_memory_allocated() - before - out.nbytes < near.nbytes / 2

"""The Triton linear against float64: in the interpreter on a CPU, and for real on a GPU."""

import concurrent.futures
from unittest import mock

import pytest
import torch

from mla_fx.lowering.device import gpu
from mla_fx.lowering.linear_problem import describe
from mla_fx.ops.linear_call import LinearCall
from tests.linear_cases import (
    BF16,
    E2M1,
    FP16,
    FP32,
    TOLERANCE,
    operands,
    packed,
    reference,
    weight_of,
)
from tests.numerics import relative_error

triton_launch = pytest.importorskip("mla_fx.lowering.triton.linear_launch")
triton_kernels = pytest.importorskip("mla_fx.lowering.triton.linear_kernels")


def linear(*args, **keywords):
    return torch.ops.mla_fx.linear(*args, **keywords, executor="triton")


def assert_right(x, codes, scales, bias=None, table=None):
    got = linear(x, codes, scales, bias, table)
    assert got.dtype == x.dtype and got.is_contiguous()
    assert relative_error(got, reference(x, codes, scales, bias, table)) < TOLERANCE[x.dtype]


def poison_the_allocator(device):
    """Memory that is freed now is what `torch.empty` returns next."""
    [torch.full((size,), torch.nan, device=device) for size in (2**8, 2**12, 2**17, 2**22) * 4]


@pytest.fixture(params=["by rule", pytest.param("specialized", marks=pytest.mark.gpu)])
def either_kernel(request, fresh_plans):
    """The rule gives the warp-specialized kernel only weights that are slow to check."""
    with preferring(request.param):
        yield


def preferring(kernel):
    """Plans take that kernel wherever it is a candidate."""
    by_rule = triton_launch.Plan.tilings

    def tilings(plan, gluon):
        return sorted(by_rule(plan, gluon), key=lambda t: t is None or t.kernel != kernel)

    return mock.patch.object(triton_launch.Plan, "tilings", tilings)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize(
    "shape", [(1, 1, 32), (3, 33, 416), (17, 130, 1632), (70, 72, 192), (300, 40, 352)], ids=str
)
def test_sizes_off_the_tile(shape, dtype, device, either_kernel):
    poison_the_allocator(device)
    bias = torch.randn(shape[1], device=device).to(dtype)
    x, codes, scales = operands(*shape, dtype, device)
    want = reference(x, codes, scales, bias)
    # The bound is for the average over many roundings. One alone may be twice as far off.
    bound = TOLERANCE[dtype] * (2 if want.numel() == 1 else 1)
    assert relative_error(linear(x, codes, scales, bias), want) < bound


@pytest.mark.parametrize(
    "rows", [5, 16, 29, 61, 250, *(pytest.param(n, marks=pytest.mark.gpu) for n in (131, 190))]
)
@pytest.mark.parametrize("gluon", [True, False], ids=["default", "portable"])
@pytest.mark.parametrize("blocks", [227, pytest.param(228, marks=pytest.mark.gpu)])
def test_every_tiling(rows, gluon, blocks, device):
    """Autotuning may choose any of them. K takes more steps than there are stages."""
    if not gluon and device == "cpu":
        pytest.skip("the interpreter's default is the portable kernel")
    columns, depth = (200, 32 * blocks) if device == "cuda" else (70, 288)
    call = LinearCall(
        *operands(rows, columns, depth, BF16, device), torch.randn(columns, device=device)
    )
    plan = triton_launch.Plan(describe(call), gpu(call.x.device), search=False)
    want = reference(*call[:4])
    tilings = triton_kernels.candidate_tilings(plan.problem, plan.gpu, gluon)
    assert {tiling.splits > 1 for tiling in tilings} == {False, True}
    for tiling in [None, *tilings]:
        poison_the_allocator(device)
        got = plan.launch(plan.prepare(tiling), call)
        assert relative_error(got, want) < TOLERANCE[BF16], tiling


@pytest.mark.gpu
@pytest.mark.parametrize("table", [None, "e2m1", "another"])
@pytest.mark.parametrize("rows", [66, 93, 150, 177, 300])
def test_tiles_of_two_bands(rows, table):
    """Batched, so that the rows past a matrix's end are the next one's."""
    x, codes, scales = map(
        torch.stack, zip(*(operands(rows, 200, 1056, BF16, "cuda") for _ in "ab"), strict=True)
    )
    scales[1, 70, 3], bias = 130, torch.randn(2, 200, device="cuda")
    values = {None: None, "e2m1": torch.tensor(E2M1), "another": torch.arange(16.0) - 7}[table]
    call = LinearCall(x, codes, scales, bias, None if values is None else values.cuda())
    plan = triton_launch.Plan(describe(call), gpu(x.device), search=False)
    want = reference(*call[:5])
    banded = [t for t in plan.tilings(gluon=True) if t and len(t.bands) == 2 and t.splits <= 2]
    assert banded or plan.gpu.arch != "sm90"
    for tiling in {t.splits: t for t in reversed(banded)}.values():
        poison_the_allocator("cuda")
        got = plan.launch(plan.prepare(tiling), call)
        assert relative_error(got, want) < TOLERANCE[BF16], tiling


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("rows", [32, 64, 544])
def test_every_code_with_every_scale_is_exact(dtype, rows, device, either_kernel):
    """One-hot rows read the weights back, so nothing may be rounded."""
    if device == "cpu" and rows == 64:
        pytest.skip("only a GPU has another kernel for 64 rows")
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(16, 16).repeat(256, 1)
    scales = torch.arange(256, dtype=torch.uint8, device=device).repeat_interleave(16)[:, None]
    x = torch.eye(32, dtype=dtype, device=device).repeat(rows // 32, 1)
    weight = weight_of(codes, scales).to(dtype)
    finite = weight.isfinite().all(-1)
    got = linear(x, codes, scales)[:32].T
    assert got[-16:].isnan().all()
    assert not got[~finite].isfinite().any()
    if device == "cpu" and dtype == BF16:  # the interpreter's cast flushes subnormal numbers
        finite &= scales[:, 0] > 1
    assert torch.equal(got[finite], weight[finite])


@pytest.mark.gpu
@pytest.mark.parametrize("rows, dtype", [(5, BF16), (70, FP16), (200, BF16), (70, FP32)], ids=str)
def test_the_kernels_of_other_gpus(rows, dtype, portable):
    assert_right(*operands(rows, 200, 2080, dtype, "cuda"))


def test_float32_rows_keep_all_their_bits(device):
    codes = torch.zeros(32, 16, dtype=torch.uint8, device=device)
    codes[range(32), [n // 2 for n in range(32)]] = torch.tensor([2, 2 << 4] * 16).to(codes)
    ones = torch.full((32, 1), 127, dtype=torch.uint8, device=device)
    x = (
        torch.randn(20, 32, device=device)
        * 2.0 ** torch.arange(-80, 120, 10, device=device)[:, None]
    )
    x[0, 0] = torch.finfo(FP32).max
    assert torch.equal(linear(x, codes, ones), x)
    x[1, 3] = torch.inf
    assert linear(x, codes, ones)[1, 3] == torch.inf


@pytest.mark.parametrize("exponent", [-100, -17, 20, 100])
def test_scales_far_from_one(exponent, device):
    x, codes, scales = operands(5, 72, 192, device=device)
    assert_right(x * 2.0**-exponent, codes, (scales.int() + exponent).to(torch.uint8))


@pytest.mark.parametrize("rows", [5, 14, 30, 70])
@pytest.mark.parametrize("byte", [128, 129, 200])
def test_one_large_scale_among_small_ones(rows, byte, device, either_kernel):
    """Wherever it lies, the kernels must notice that it is too large to fold."""
    columns, depth = (2100, 4608) if device == "cuda" else (140, 256)
    x, codes, scales = operands(rows, columns, depth, device=device)
    for column in range(0, len(scales), 67):
        scales[column, column * 37 % scales.shape[1]] = byte
    want = reference(x, codes, scales)
    size = want.norm(dim=0)
    assert relative_error(linear(x, codes, scales) / size, want / size) < TOLERANCE[BF16]


@pytest.mark.parametrize("rows", [5, 70])
def test_nan_stays_in_its_row_and_column(rows, device, either_kernel):
    x, codes, scales = operands(rows, 40, 2880, device=device)
    padded = torch.full((40, 128), 255, dtype=torch.uint8, device=device)
    padded[:, :90] = scales
    x[2, 2879], padded[7, 89] = torch.nan, 255
    assert reference(x, codes, padded[:, :90]).isnan().sum() == rows + 40 - 1
    assert_right(x, codes, padded[:, :90])


def within_nan(tensor, before, after):
    """The same values, inside longer rows of NaN or 255."""
    filler = torch.nan if tensor.is_floating_point() else 255
    longer = torch.nn.functional.pad(tensor, (before, after), value=filler)
    return longer[..., before : before + tensor.shape[-1]]


LAYOUTS = {
    "off every boundary": lambda t: within_nan(t, 3, 2),
    "aligned slice": lambda t: within_nan(t, 16, 32),
    "aligned rows from an odd start": lambda t: within_nan(t, 1, 15),
    "transposed": lambda t: t.T.contiguous().T,
    "every other element": lambda t: t.repeat_interleave(2, -1)[:, ::2],
    "one row repeated": lambda t: t[:1].expand_as(t),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("which", range(3), ids=["x", "codes", "scales"])
def test_strides_and_alignment(layout, which, device):
    args = list(operands(5, 37, 224, device=device))
    args[which] = LAYOUTS[layout](args[which])
    assert_right(*args, torch.randn(74, device=device)[1::2])


@pytest.mark.parametrize("which", range(3), ids=["x", "codes", "scales"])
def test_many_rows_within_longer_ones(which, device, either_kernel):
    args = list(operands(70, 37, 224, device=device))
    for layout in "off every boundary", "aligned slice", "one row repeated":
        assert_right(*args[:which], LAYOUTS[layout](args[which]), *args[which + 1 :])


def test_leading_dimensions(device):
    x, weight = torch.randn(3, 4, 2, 64, device=device).to(BF16), packed(24, 64, device=device)
    for view in x, x[:, :, 1], x[:, 1:], x.transpose(0, 1), x[1, 1, 1]:
        assert_right(view, *weight)


@pytest.mark.parametrize("rows, depth", [(3, 2080), (70, 96), (70, 2176), (520, 96)])
def test_batched_weights(rows, depth, device, either_kernel):
    x = torch.randn(rows, 3, depth, device=device).to(BF16).transpose(0, 1)
    codes, scales = packed(3, 44, depth, device=device)
    bias = torch.randn(3, 40, device=device).to(BF16)
    assert_right(x, codes[:, 4:], scales[:, 4:], bias)
    assert_right(x[:1].expand_as(x), codes[:, 4:], scales[:, 4:], bias[:1].expand_as(bias))
    assert_right(x, codes[:1].expand_as(codes), scales[:1].expand_as(scales))
    scales[1, :, 0] = 255  # just past the first matrix's last block
    assert_right(x, codes, scales)


@pytest.mark.parametrize("rows", [5, 300])
def test_float32_output_keeps_the_sums(rows, device, either_kernel):
    args = operands(rows, 40, 416, device=device)
    got = linear(*args, out_dtype=FP32)
    assert got.dtype == FP32
    assert relative_error(got, reference(*args)) < TOLERANCE[FP32]


def test_native_types(device):
    x, codes, scales = operands(5, 41, 96, device=device)
    want = linear(x, codes, scales)
    for code_type in torch.float4_e2m1fn_x2, torch.int8:
        assert torch.equal(
            linear(x, codes.view(code_type), scales.view(torch.float8_e8m0fnu)), want
        )


def usual_table(shape, device):
    values, byte = torch.tensor(E2M1, device=device), torch.arange(256, device=device)
    pairs = torch.stack([values[byte % 16], values[byte // 16]], -1)
    return pairs if len(shape) == 2 else values[: shape[0]]


@pytest.mark.parametrize("shape", [(16,), (8,), (256, 2)], ids=str)
@pytest.mark.parametrize("rows, depth", [(5, 2080), (70, 96), (20, 2080), (520, 96)])
def test_a_code_table_is_read_at_each_call(shape, rows, depth, device, either_kernel):
    args, table = operands(rows, 40, depth, device=device), usual_table(shape, device)
    assert torch.equal(linear(*args, None, table), linear(*args))
    table.view(-1)[-1] = 100
    assert_right(*args, None, table)
    table.copy_(torch.randn(shape).to(BF16))
    assert_right(*args, None, table)


def test_the_padding_of_k_never_reads_the_table(device):
    x, codes, scales = operands(5, 40, 96, device=device)
    table = usual_table((16,), device)
    table[0] = torch.nan
    assert_right(x, codes | 0x11, scales, None, table)


@pytest.mark.parametrize("shape", [(0, 8, 64), (4, 0, 64), (4, 8, 0)], ids=str)
def test_empty_operands(shape, device):
    bias = torch.randn(shape[1], device=device).to(BF16)
    got = linear(*operands(*shape, device=device), bias)
    assert torch.equal(got, bias.expand(shape[:2]))


def test_split_sums_repeat_bit_for_bit_and_change_no_input(device):
    args = operands(3, 24, 4096, device=device)
    plan = triton_launch.Plan(describe(LinearCall(*args)), gpu(args[0].device), search=False)
    assert plan.candidates()[0].splits > 1
    before, first = [arg.clone() for arg in args], linear(*args)
    for _ in range(50 if device == "cuda" else 2):
        poison_the_allocator(device)
        assert torch.equal(linear(*args), first)
    assert all(map(torch.equal, args, before))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 2112, 7168), (64, 7168, 2048), (256, 3072, 1536)], ids=str)
def test_error_is_no_more_than_eagers(shape):
    x, codes, scales = operands(*shape, device="cuda")
    want = reference(x, codes, scales)
    eager = relative_error(x @ weight_of(codes, scales).to(BF16).T, want)
    assert relative_error(linear(x, codes, scales), want) < 1.05 * eager


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2, 64])
def test_a_replayed_chain_sees_new_inputs_and_weights(rows, either_kernel):
    """Each kernel starts while the one before it ends, and must wait for its result."""
    x, codes, scales = operands(rows, 512, 512, device="cuda")
    scales -= 4

    def chain(synchronise):
        out = x
        for _ in range(6):
            out = linear(out, codes, scales)
            synchronise()
        return out

    chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(lambda: None)
    for _ in range(5):
        x.normal_()
        codes.random_(256)
        poison_the_allocator("cuda")
        graph.replay()
        assert out.isfinite().all() and torch.equal(out, chain(torch.cuda.synchronize))


@pytest.mark.gpu
def test_threads_on_their_own_streams_share_no_workspace():
    cases = [operands(3, 24, 4096, device="cuda") for _ in range(4)]
    wanted = [linear(*args) for args in cases]
    torch.cuda.synchronize()

    def repeat(args):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**6)
            x = args[0].clone()  # ready only on this stream
            return torch.stack([linear(x, *args[1:]) for _ in range(100)]).cpu()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for outs, want in zip(pool.map(repeat, cases), wanted, strict=True):
            assert (outs == want.cpu()).all()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 256])
def test_no_dequantized_copy_is_allocated(rows):
    args = operands(rows, 7168, 4096, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    linear(*args)
    assert torch.cuda.max_memory_allocated() - before < 7168 * 4096 * 2 / 3


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [3, 300])
def test_offsets_beyond_int32(rows, either_kernel):
    """Rows 2 ** 27 bytes apart, so that little memory is touched."""
    x, codes, scales = operands(rows, 40, 64, device="cuda")
    pool = torch.empty(40, 2**27, dtype=torch.uint8, device="cuda")
    far_codes, far_scales = pool[:, :32].copy_(codes), pool[:, 64:66].copy_(scales)
    far_x = pool.view(BF16).view(320, -1)[:: 319 // (rows - 1)][:rows, 128:192].copy_(x)
    assert_right(far_x, far_codes, far_scales)


@pytest.mark.gpu
def test_a_batch_beyond_the_grid_limit_and_an_output_beyond_int32():
    batch = 2**16 + 5
    x = torch.randn(1, 64, 32, device="cuda").to(BF16).expand(batch, -1, -1)
    codes, scales = (t.expand(batch, -1, -1) for t in packed(1, 512, 32, device="cuda"))
    out = linear(x, codes, scales)
    assert out.numel() > 2**31
    assert relative_error(out[0], reference(x[0], codes[0], scales[0])) < TOLERANCE[BF16]
    assert torch.equal(out[-1], out[0])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_tensors_device_need_not_be_the_current_one():
    assert_right(*operands(5, 72, 192, device="cuda:1"))

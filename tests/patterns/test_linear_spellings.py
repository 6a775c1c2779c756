"""Ways to dequantize MXFP4 that must match, and look-alikes that must not."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.graphs import compile_and_run, error_against_eager
from tests.linear_cases import BF16, E2M1, FP16, FP32, operands, packed
from tests.linear_graphs import assert_fused, dequantize, factors, nibbles, values

M, N, K = 5, 40, 192


def assert_refused(fn, *args, cause):
    compiled = compile_and_run(fn, *args)
    assert not compiled.report.rewrites and not compiled.ops["linear"]
    (miss,) = compiled.report.misses
    assert miss.kind == "mxfp4_linear" and cause in miss.reason, miss.reason
    assert miss.source.startswith(__file__)
    assert error_against_eager(compiled.output, fn, *args) < 5e-3


def as_linear(spelling):
    return lambda x, *weight: F.linear(x, spelling(*weight).to(x.dtype))


def strided_writes(codes, scales):
    table = torch.tensor(E2M1, device=codes.device)
    out = torch.empty(len(codes), 2 * codes.shape[1], dtype=BF16, device=codes.device)
    out[:, ::2], out[:, 1::2] = table[(codes % 16).int()], table[(codes // 16).int()]
    return torch.ldexp(out.view(*scales.shape, 32), scales[..., None].int() - 127).flatten(1)


def fields(codes, scales):
    n = nibbles(codes)
    exponent, mantissa = (n >> 1) & 3, n & 1
    size = torch.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * 2.0 ** (exponent - 1))
    return size * (1 - 2 * (n >> 3)) * (scales.int() << 23).view(FP32).repeat_interleave(32, 1)


def half_precision_bits(codes, scales):
    n = nibbles(codes).short()
    return (((n & 7) << 9) | ((n & 8) << 12)).view(FP16).float() * 16384 * factors(scales)


def table_of_byte_pairs(codes, scales):
    table = torch.tensor([[E2M1[b % 16], E2M1[b // 16]] for b in range(256)], device=codes.device)
    return F.embedding(codes.long(), table).flatten(1) * factors(scales)


def table_built_in_the_graph(codes, scales):
    sizes = torch.tensor(E2M1[:8]).to(codes.device)
    powers = 2.0 ** (torch.arange(256, device=codes.device) - 127.0)
    blocks = torch.cat([sizes, -sizes])[nibbles(codes)].view(*scales.shape, 32)
    return (blocks * powers[scales.long()].unsqueeze(-1)).flatten(1)


def doubled_integers(codes, scales):
    table = torch.tensor([int(2 * v) for v in E2M1], dtype=torch.int8, device=codes.device)
    return table.take(nibbles(codes)) * factors(scales, bias=128)


def gathered(codes, scales):
    table = torch.tensor(E2M1, device=codes.device).expand(len(codes), 16)
    return table.gather(1, nibbles(codes)) / torch.exp2(127.0 - scales).repeat_interleave(32, 1)


def shifted_by_a_tensor(codes, scales):
    shifts = torch.tensor([0, 4], dtype=torch.uint8, device=codes.device)
    index = ((codes.unsqueeze(-1) >> shifts) & 15).int().flatten()
    found = torch.tensor(E2M1, device=codes.device).index_select(0, index)
    return (found.view(-1, 32) * 2 ** (scales.view(-1, 1).float() - 127)).view(len(codes), -1)


def indexed_by_position(codes, scales):
    k = torch.arange(2 * codes.shape[1], device=codes.device)
    nibble = (codes[:, k // 2].long() >> (4 * (k % 2))) & 15
    return torch.tensor(E2M1, device=codes.device)[nibble] * torch.exp2(scales[:, k >> 5] - 127.0)


def scaled_before_interleaving(codes, scales):
    table = torch.tensor(E2M1, dtype=BF16, device=codes.device)
    factor = scales.view(torch.float8_e8m0fnu).to(BF16).repeat_interleave(16, 1)
    out = codes.new_zeros(*codes.shape, 2, dtype=BF16)
    out[..., 0], out[..., 1] = table[codes.long() & 15] * factor, table[codes.long() >> 4] * factor
    return out.flatten(1)


def masked_writes(codes, scales):
    n = nibbles(codes)
    out = torch.tensor(E2M1[:8], device=codes.device)[n & 7]
    factor = factors(scales)
    factor[scales.repeat_interleave(32, 1) == 255] = math.nan
    return torch.where(n >= 8, -out, out) * factor


SPELLINGS = [
    dequantize,
    strided_writes,
    fields,
    half_precision_bits,
    table_of_byte_pairs,
    table_built_in_the_graph,
    doubled_integers,
    gathered,
    shifted_by_a_tensor,
    indexed_by_position,
    scaled_before_interleaving,
    masked_writes,
]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(spelling, device):
    assert_fused(as_linear(spelling), *operands(M, N, K, device=device))


@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
def test_other_types(dtype, device):
    compiled = assert_fused(
        as_linear(dequantize), *operands(M, N, 32, dtype, device), tolerance=1e-3
    )
    assert compiled.calls("linear")[0]["x"].meta["val"].dtype == dtype


def test_our_own_dequantization(device):
    from mla_fx.formats import dequantize_mxfp4

    fn = as_linear(lambda codes, scales: dequantize_mxfp4(codes, scales, BF16))
    assert_fused(fn, *operands(M, N, K, device=device))


def test_native_types_and_blocks_of_bytes(device):
    def spelling(blocks, scales):
        return (values(blocks.view(torch.uint8)) * scales.float()[..., None]).flatten(1)

    x, codes, scales = operands(M, N, K, device=device)
    blocks = codes.view(N, -1, 16).view(torch.float4_e2m1fn_x2)
    fn = as_linear(spelling)
    compiled = assert_fused(fn, x, blocks, scales.view(torch.float8_e8m0fnu), codegen=True)
    assert compiled.calls("linear")[0]["codes"].meta["val"].dtype == torch.float4_e2m1fn_x2


def test_padded_scale_rows(device):
    x, codes, _ = operands(M, N, K, device=device)
    fn = as_linear(lambda codes, scales: dequantize(codes, scales[:N, : K // 32]))
    assert_fused(fn, x, codes, packed(64, 256, device=device)[1])


def test_bytes_that_the_graph_changes_first(device):
    fn = as_linear(lambda codes, scales: dequantize(codes ^ 0x80, scales + 1))
    assert_fused(fn, *operands(M, N, K, device=device), left={"bitwise_xor", "add"})


BY_TABLE = {
    "16 values": (E2M1, lambda table, codes: table.to(BF16)[nibbles(codes)]),
    "8 sizes": (E2M1[:8], lambda t, codes: t[nibbles(codes) & 7] * (1 - nibbles(codes) // 8 * 2)),
    "byte pairs": (
        [[E2M1[b % 16], E2M1[b // 16]] for b in range(256)],
        lambda table, codes: table[codes.long()].flatten(1),
    ),
}


@pytest.mark.parametrize("kind", BY_TABLE)
def test_a_table_that_is_an_input_is_read_at_run_time(kind, device):
    entries, look_up = BY_TABLE[kind]
    fn = as_linear(lambda codes, scales, table: look_up(table, codes) * factors(scales))
    table = torch.tensor(entries, device=device)
    for given in table, torch.randn_like(table):
        torch.compiler.reset()
        compiled = assert_fused(fn, *operands(M, N, K, device=device), given)
        assert compiled.calls("linear")[0]["code_table"].op == "placeholder"


def high_nibble_first(codes, scales):
    return dequantize((codes.int() >> 4) | (codes.int() << 4) & 255, scales)


def halves_apart(codes, scales):
    table = torch.tensor(E2M1, device=codes.device)
    return table[torch.cat([codes & 15, codes >> 4], -1).long()] * factors(scales)


LOOK_ALIKES = {
    "the low nibble comes first": high_nibble_first,
    "one code byte and one scale byte": halves_apart,
    "gives 8, but is 6": lambda c, s: values(c, [*E2M1[:7], 8.0, *E2M1[8:]]) * factors(s),
    "gives -8, but is 0": lambda c, s: (nibbles(c) - 8) * factors(s),
    "with scale byte 127 gives 1, but is 0.5": lambda c, s: values(c) * factors(s, bias=126),
    "scale byte 140": lambda c, s: (values(c) * factors(s)).clamp(-40000, 40000),
    "scale byte 141": lambda c, s: values(c).half() * factors(s).half(),
    "scale byte 255": lambda c, s: values(c) * factors(s.int().clamp_max(254)),
    "gives another order": lambda c, s: values(c) * factors(s)[:, ::32].repeat(1, 32),
    "goes through": lambda c, s: dequantize(c, s) * torch.arange(K, device=c.device),
    "goes through rev": lambda c, s: dequantize(c, s).flip(1),
}


@pytest.mark.parametrize("cause", LOOK_ALIKES)
def test_look_alikes(cause, device):
    assert_refused(as_linear(LOOK_ALIKES[cause]), *operands(M, N, K, device=device), cause=cause)


def test_other_block_sizes_and_axes(device):
    x, codes, _ = operands(M, K, K, device=device)

    def blocks_of(codes, scales):
        return values(codes) * torch.exp2(scales - 127.0).repeat_interleave(K // scales.shape[1], 1)

    for count in K // 16, K // 64:
        scales = packed(K, 32 * count, device=device)[1]
        assert_refused(as_linear(blocks_of), x, codes, scales, cause="each 32 values")
    untransposed = as_linear(lambda codes, scales: dequantize(codes, scales).T)
    assert_refused(untransposed, x, *packed(K, K, device=device), cause="summed dimension")


def test_other_data_in_the_weight(device):
    args = operands(M, N, K, device=device)
    per_row = as_linear(lambda codes, scales, factor: dequantize(codes, scales) * factor)
    assert_refused(per_row, *args, torch.rand(N, 1, device=device), cause="also depend on")

    powers = torch.exp2(torch.arange(256.0, device=device) - 127)
    by_table = as_linear(lambda c, s, t: values(c) * t[s.long()].repeat_interleave(32, 1))
    assert_refused(by_table, *args, powers, cause="is read at run time")


@pytest.mark.parametrize("change", [torch.abs, lambda v: v.clamp(-100, 100)])
def test_a_run_time_table_must_reach_the_product_unchanged(change, device):
    fn = as_linear(lambda codes, scales, table: change(table[nibbles(codes)]) * factors(scales))
    table = torch.tensor(E2M1, device=device) * 50
    assert_refused(fn, *operands(M, N, K, device=device), table, cause="read at run time")


def test_ordinary_linears_get_no_report(device):
    def fn(x, weight, scale, dense):
        return F.linear(F.linear(x, weight.to(BF16) * scale), dense)

    weight = torch.randint(-128, 128, (N, K), dtype=torch.int8, device=device)
    x, scale, dense = (torch.randn(s, device=device).to(BF16) for s in ((M, K), (N, 1), (8, N)))
    report = compile_and_run(fn, x, weight, scale, dense).report
    assert not report.rewrites and not report.misses


def test_transformers_gpt_oss(device):
    convert = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
    codes, scales = packed(3, N, K, device=device)
    x, bias = (torch.randn(s, device=device).to(BF16) for s in ((3, M, K), (3, N)))

    def experts(x, blocks, scales, bias):
        return torch.bmm(x, convert(blocks, scales)) + bias[..., None, :]

    assert_fused(experts, x, codes.view(3, N, -1, 16), scales, bias)


def test_transformers_deepseek(device):
    module = pytest.importorskip("transformers.integrations.finegrained_fp8")
    convert = module.Fp8Dequantize(None)._dequantize_one
    x, codes, scales = operands(M, N, K, device=device)
    assert_fused(as_linear(convert), x, codes.view(torch.int8), scales.view(torch.float8_e8m0fnu))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_torchao(dtype, device):
    to_dtype = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor").to_dtype
    fn = as_linear(lambda c, s: to_dtype(c, s, torch.float4_e2m1fn_x2, 32, dtype))
    x, codes, scales = operands(M, N, K, dtype, device)
    assert_fused(fn, x, codes, scales.view(torch.float8_e8m0fnu))


def test_torchao_tensor(device):
    module = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x, dense = (torch.randn(s, device=device).to(BF16) for s in ((M, K), (N, K)))
    weight = module.MXTensor.to_mx(dense, torch.float4_e2m1fn_x2, 32)
    assert_fused(as_linear(lambda weight: weight.dequantize()), x, weight)

    both = module.QuantizeTensorToMXKwargs(torch.float4_e2m1fn_x2)
    weight = module.MXTensor.to_mx(dense, torch.float4_e2m1fn_x2, 32, act_quant_kwargs=both)
    (call,) = assert_fused(F.linear, x, weight, left=None).calls("linear")
    assert call["quantized_activations"]


def test_compressed_tensors(device):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize as apply_scales

    settings = preset_name_to_scheme("MXFP4A16", ["Linear"]).weights

    def decompress(codes, scales):
        unscaled = unpack_fp4_from_uint8(codes, N, K)
        return apply_scales(unscaled, decompress_mx_scale(scales), args=settings, dtype=BF16)

    assert_fused(as_linear(decompress), *operands(M, N, K, device=device), left=None)

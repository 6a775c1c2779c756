import math
import re

import pytest
import torch

from mla_fx.errors import ExecutorError
from mla_fx.ops import mla_attention
from mla_fx.ops.attention import attention
from mla_fx.ops.attention_call import AttentionCall
from tests.attention_cases import BF16, FP8, FP32, MXFP4, assert_right, make_call, to_device

POSITIONAL = *AttentionCall._fields[:4], "qo_indptr", "kv_indptr", "kv_indices"


def ragged(device, **options):
    call = make_call([40, 0, 17], [3, 1, 2], paging="indptr", causal=True, **options)
    return to_device(call, device)


def keywords(call):
    return {name: getattr(call, name) for name in (*POSITIONAL, "scale", "kv_lens", "causal")}


def test_the_schema_is_the_call():
    arguments = attention._schema.arguments
    assert tuple(argument.name for argument in arguments) == AttentionCall._fields
    defaults = {a.name: a.default_value for a in arguments if a.has_default_value()}
    assert defaults == AttentionCall._field_defaults


@pytest.mark.parametrize("executor", ["auto", "triton", "torch"])
def test_a_request_without_keys_gives_zeros_among_right_answers(executor, device):
    call = ragged(device)
    out, lse = mla_attention(**keywords(call), return_lse=True, executor=executor)
    assert_right(call, (out, lse))
    assert not out[3].any() and (lse[3] == -math.inf).all()
    assert torch.equal(mla_attention(**keywords(call), executor=executor), out)


@pytest.mark.parametrize("form", ["number", "scalar", "token", "pair"])
def test_each_form_of_fp8_scale(form, device):
    call = ragged(device, cache=FP8, scales="token")
    half = torch.full((1, 1), 0.5, device=device)
    given, meant = {
        "number": (0.5, (half, half)),
        "scalar": (half[0, 0], (half, half)),
        "token": (call.latent_scale, (call.latent_scale,) * 2),
        "pair": ((0.5, call.rope_scale), (half, call.rope_scale)),
    }[form]
    got = mla_attention(**keywords(call), kv_scale=given, return_lse=True)
    assert_right(call._replace(latent_scale=meant[0], rope_scale=meant[1]), got)


def test_each_form_of_mxfp4_cache(device):
    call = ragged(device, cache=MXFP4)
    pair = call.latent_scale, call.rope_scale
    assert_right(call, mla_attention(**keywords(call), kv_scale=pair, return_lse=True))
    typed = {n: getattr(call, n).view(torch.float4_e2m1fn_x2) for n in POSITIONAL[2:4]}
    joint = torch.cat(pair, 2).view(torch.float8_e8m0fnu)
    assert_right(call, mla_attention(**keywords(call) | typed, kv_scale=joint, return_lse=True))


def test_picks_from_records_of_bytes(device):
    call = ragged(device, cache=FP8, scales=(32, FP32), rope=BF16, picks=9)
    fields = call.latent_cache, call.latent_scale, call.rope_cache
    records = torch.cat([field.contiguous().view(torch.uint8) for field in fields], 2)
    codes, scales, rope = records.split([64, 8, 64], 2)
    views = {"latent_cache": codes.view(FP8), "rope_cache": rope.view(BF16)}
    given = keywords(call) | views | {"kv_scale": scales.view(FP32), "indices": call.indices}
    assert_right(call, mla_attention(**given, return_lse=True))


def test_one_tensor_of_block_scales_serves_both_parts(device):
    call = ragged(device, cache=FP8, scales=(32, torch.uint8))
    joint = torch.cat([call.latent_scale, call.rope_scale], 2)
    assert_right(call, mla_attention(**keywords(call), kv_scale=joint, return_lse=True))


@pytest.mark.parametrize(
    "blocks, message",
    [
        ([5], "kv_scale has 5 blocks for 96 columns"),
        ([4, 1], "kv_scale[0] has 4 blocks for 64 columns"),
    ],
)
def test_blocks_of_another_size_are_refused(blocks, message, device):
    scales = [torch.ones(7, 16, count, device=device) for count in blocks]
    with pytest.raises(ValueError, match=re.escape(message)):
        mla_attention(
            **keywords(ragged(device, cache=FP8)), kv_scale=scales if scales[1:] else scales[0]
        )


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_into_one_graph(dynamic, device):
    call = ragged(device, cache=FP8, scales="token")
    scales = call.latent_scale, call.rope_scale
    compiled = torch.compile(mla_attention, fullgraph=True, dynamic=dynamic)
    given = keywords(call) | {"kv_scale": scales, "return_lse": True, "check_values": True}
    assert_right(call, compiled(**given))
    call.kv_indices[0] = 99
    with pytest.raises(ValueError, match=r"kv_indices\[0\] is 99"):
        compiled(**given)


@pytest.mark.parametrize("return_lse", [False, True])
def test_opcheck(return_lse, device):
    call = ragged(device, return_lse=return_lse)
    torch.library.opcheck(attention, tuple(call))
    indices = call.qo_indptr, call.kv_indptr, call.kv_indices, call.kv_lens
    torch.library.opcheck(torch.ops.mla_fx.checked_indptr.default, (*indices, 6, 7, 16))


@pytest.mark.gpu
def test_replays_in_a_cuda_graph():
    call = ragged("cuda")
    mla_attention(**keywords(call), kv_scale=1.0, return_lse=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = mla_attention(**keywords(call), kv_scale=1.0, return_lse=True)
    call.kv_lens.copy_(torch.tensor([5, 0, 32]))
    graph.replay()
    assert_right(call, got)


def ints(*values):
    return lambda t: torch.tensor(values, device=t.device)


BAD = [
    ("q_latent", lambda t: t[0], "q_latent has the shape [16, 64], not [tokens, heads, C]"),
    ("q_latent", lambda t: t.double(), "q_latent is torch.float64"),
    ("q_latent", lambda t: None, "q_latent is a NoneType, not a tensor"),
    ("q_rope", lambda t: t[:, :3], "q_rope has the shape [6, 3, 32], not [6, 16, R]"),
    ("q_rope", lambda t: t.half(), "q_rope is torch.float16, not torch.bfloat16"),
    ("latent_cache", lambda t: t[..., :32], "latent_cache has the shape [7, 16, 32]"),
    ("latent_cache", lambda t: t.float(), "latent_cache is torch.float32"),
    ("rope_cache", lambda t: t[:3], "rope_cache has the shape [3, 16, 32], not [7, 16, 32]"),
    ("rope_cache", lambda t: t.to("meta"), "rope_cache is on meta"),
    ("qo_indptr", lambda t: t.float(), "qo_indptr is torch.float32"),
    ("qo_indptr", lambda t: t[:0], "qo_indptr is empty"),
    ("kv_indptr", lambda t: t[1:], "kv_indptr has the shape [3], not [4]"),
    ("kv_indices", lambda t: t[None], "kv_indices has the shape [1, 5]"),
    ("kv_lens", lambda t: t.tolist(), "kv_lens is a list"),
    ("indices", lambda _: torch.ones(6, 4), "indices is torch.float32"),
    ("indices", lambda _: torch.ones(3, 4).int(), "indices has the shape [3, 4], not [6, picks]"),
    ("scale", torch.tensor, "scale is a Tensor, not a number"),
    ("kv_scale", lambda _: torch.ones(7), "kv_scale has the shape [7], not [7, 16]"),
    ("kv_scale", lambda _: (1.0, 2.0, 3.0), "kv_scale has 3 items"),
    ("kv_scale", lambda _: (1.0, "2"), "kv_scale[1] is a str"),
    ("executor", lambda _: "cuda", "executor is 'cuda', not 'auto' or one of"),
    ("precision", lambda _: "low", "precision is 'low'"),
    ("qo_indptr", ints(0, 3, 2, 6), "qo_indptr falls from 3 to 2 at index 2"),
    ("qo_indptr", ints(0, 3, 4, 7), "qo_indptr[3] is 7, and there are 6 tokens"),
    ("kv_indptr", ints(-1, 3, 3, 5), "kv_indptr[0] is -1"),
    ("kv_indptr", ints(0, 3, 3, 6), "there are 5 entries in kv_indices"),
    ("kv_indices", ints(0, 1, 2, 3, 7), "kv_indices[4] is 7, and there are 7 pages"),
    ("kv_indices", ints(0, -1, 2, 3, 4), "kv_indices[1] is -1"),
    ("kv_lens", ints(49, 0, 17), "kv_lens[0] is 49, and its pages hold 48"),
    ("kv_lens", ints(40, -1, 17), "kv_lens[1] is -1"),
]


@pytest.mark.parametrize("name, change, message", BAD, ids=[case[2] for case in BAD])
def test_bad_input_names_the_argument(name, change, message, device):
    given = keywords(ragged(device))
    given[name] = change(given.get(name))
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        mla_attention(**given, check_values=device != "cpu")


def test_padding_in_the_page_table_passes_the_value_checks(device):
    call = ragged(device)
    call.kv_lens[0], call.kv_indices[2] = 32, -1
    assert_right(call, mla_attention(**keywords(call), return_lse=True, check_values=True))


def test_mxfp4_needs_scales_and_whole_blocks(device):
    with pytest.raises(TypeError, match="an MXFP4 cache needs its E8M0 bytes as kv_scale"):
        mla_attention(**keywords(ragged(device, cache=MXFP4)))
    with pytest.raises(ValueError, match="64 and 16 wide, and an MXFP4 cache needs multiples"):
        mla_attention(**keywords(ragged(device, cache=MXFP4, widths=(64, 16))))


def test_gradients_are_refused(device):
    given = keywords(ragged(device))
    given["q_rope"].requires_grad_()
    with torch.enable_grad(), pytest.raises(ValueError, match="q_rope needs a gradient"):
        mla_attention(**given)


def test_widths_beyond_the_kernel_run_on_torch_unless_triton_is_forced(device):
    call = ragged(device, widths=(576, 0))
    assert_right(call, mla_attention(**keywords(call), return_lse=True))
    with pytest.raises(ExecutorError, match=r"latent widths up to 512.*auto, torch"):
        mla_attention(**keywords(call), executor="triton")

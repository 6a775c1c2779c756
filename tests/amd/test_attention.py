"""Everything that an attention call means holds on AITER."""

import itertools
import math

import pytest
import torch

from mla_fx.lowering.torch import attention as torch_executor
from mla_fx.ops.attention import attention, mla_attention
from mla_fx.ops.policy import with_policy
from tests.amd.cases import TOLERANCE, C, D, check, make_call, on_gfx950, with_visible
from tests.attention_cases import BF16, FNUZ, FP8, FP32, reference, to_device
from tests.numerics import relative_error


@pytest.mark.sweep
def test_every_shape_is_padded_onto_the_allow_list_or_declined(amd):
    """The stand-in's own list would abort anything else."""
    ran = 0
    for heads, tokens, fp8, lse in itertools.product(
        [1, 12, 20, 40, 64, 100, 130], [1, 2, 4, 5], [False, True], [False, True]
    ):
        dtype = amd.fp8 if fp8 else BF16
        call = make_call([7], tokens, heads=heads, dtype=dtype, causal=True, return_lse=lse)
        try:
            padded = check(amd, call, want=torch_executor.run(None, call._replace(out_dtype=FP32)))
        except RuntimeError as error:
            assert "AITER" in str(error) and f"{heads} heads" in str(error)
            assert tokens > 1 or heads > 128 or lse
        else:
            assert heads <= padded[3] <= max(2 * heads, 16)
            ran += 1
    assert len(amd.attentions) == ran > 24


@pytest.mark.parametrize("paging", ["dense", "table", "indptr"])
@pytest.mark.parametrize("tokens", [1, 3, 6])
@pytest.mark.parametrize("nan_if_empty", [False, True])
@on_gfx950
def test_requests_that_are_empty_or_shorter_than_their_queries(amd, paging, tokens, nan_if_empty):
    call = make_call(
        [0, 21, 2, 1, 0], tokens, paging=paging, page_size=4, causal=True, index_dtype=torch.int64
    )
    check(amd, call._replace(nan_if_empty=nan_if_empty, return_lse=tokens == 1))


@on_gfx950
def test_a_dense_cache_shorter_than_its_queries(amd):
    check(amd, make_call([2, 2], 4, causal=True, nan_if_empty=True))


@on_gfx950
def test_lengths_and_bounds_of_any_value(amd):
    call = make_call([12] * 6, cache=amd.fp8, scales="shared")
    bounds = {
        "kv_lens": [2**40, -3, 12, 9, 12, 7],
        "key_starts": [-5, 0, 4, 9, 2**40, 2],
        "key_ends": [99, 12, 5, 12, 12, -(2**40)],
    }
    strided = {name: torch.tensor(v).repeat_interleave(2)[::2] for name, v in bounds.items()}
    check(amd, call._replace(**strided))


@pytest.mark.parametrize("paging", ["dense", "table"])
@pytest.mark.parametrize("tokens", [1, 2])
@on_gfx950
def test_visible_keys_are_compacted(amd, paging, tokens):
    call = make_call(
        [24, 24, 24, 20], tokens, cache=amd.fp8, scales="shared", paging=paging, page_size=8
    )
    visible = torch.rand(4, 24) < 0.5
    visible[1] = False
    call = with_visible(call, visible)
    if tokens == 1:
        call = call._replace(key_starts=torch.tensor([3, 0, 0, 1]))
    assert check(amd, call)[3:] == (16 * tokens, 1)


@on_gfx950
def test_one_row_of_visible_keys_for_all_requests(amd):
    check(amd, with_visible(make_call([9] * 3), torch.rand(1, 9) < 0.6))


@on_gfx950
def test_slices_of_a_page_table_with_gaps_between_them(amd):
    call = make_call([8, 12, 8], paging="indptr", page_size=4)
    starts, stops = torch.tensor([5, 0, 3, 4]), torch.tensor([7, 2, 4])
    check(amd, call._replace(kv_indptr=starts, kv_stops=stops, kv_lens=None))


@pytest.mark.parametrize("heads", [16, pytest.param(100, marks=pytest.mark.sweep)])
@on_gfx950
def test_ragged_prefill_with_tokens_that_no_request_owns(amd, heads):
    call = make_call(
        [9, 5, 2, 0, 8], [9, 0, 5, 2, 4], heads=heads, paging="indptr", page_size=4, causal=True
    )
    call = call._replace(qo_indptr=torch.tensor([2, 9, 9, 14, 16, 19]), nan_if_empty=True)
    assert check(amd, call)[0] == "prefill"


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("paging", ["dense", "indptr"])
@pytest.mark.parametrize("offsets", [[0, 1, 2, 3, 4, 5], [1, 4, 4, 4, 4, 4], [0, 0, 1, 4, 5, 5]])
@on_gfx950
def test_a_decode_whose_tokens_are_shared_out_by_offsets(amd, offsets, paging, causal):
    call = make_call([30, 5, 2, 0, 8], [1] * 5, cache=amd.fp8, paging=paging, page_size=4)
    call.kv_lens[0] = 33  # beyond the cache
    call = call._replace(qo_indptr=torch.tensor(offsets), key_starts=torch.tensor([3, 0, 2, 0, 1]))
    assert check(amd, call._replace(causal=causal, nan_if_empty=True))[0] == "persistent"


@on_gfx950
def test_requests_that_share_their_keys(amd):
    call = make_call([8, 8, 8], paging="indptr", page_size=4)
    starts, stops = torch.tensor([0, 0, 1, 6]), torch.tensor([6, 5, 6])
    check(amd, call._replace(kv_indptr=starts, kv_stops=stops, kv_lens=None))


def test_the_public_op_reaches_the_persistent_decode(amd):
    call = make_call([9, 30], [1, 1], cache=amd.fp8, scales="shared", paging="indptr")
    c = to_device(call, amd.device)
    out = mla_attention(
        *c[:4], *c[5:7], c.kv_indices, scale=c.scale, kv_lens=c.kv_lens, kv_scale=c.latent_scale
    )
    assert relative_error(out, reference(call)[0]) < TOLERANCE and len(amd.plans) == 1


@on_gfx950
@pytest.mark.parametrize("paging", ["dense", "table", "indptr"])
@pytest.mark.parametrize("tokens", [1, 2, [3, 0, 2]])
def test_picks_with_padding_and_repeats(amd, paging, tokens):
    call = make_call([30, 0, 7], tokens, picks=12, paging=paging, page_size=4, causal=True)
    call = call._replace(indices=call.indices.long().T.contiguous().T, return_lse=True)
    call.indices[0, :3] = torch.tensor([2**32 + 1, 5, 5])
    starts = torch.arange(len(call.indices))
    assert check(amd, call._replace(key_starts=starts))[3:] == (16, 1)


@on_gfx950
def test_padding_among_the_picks_of_a_dense_cache_of_one_key(amd):
    check(amd, make_call([1, 1], indices=torch.tensor([[-1, 0, -9], [0, 0, 1]])))


def test_picks_from_an_fp8_cache_under_a_mask(amd):
    call = make_call([30, 30], 2, picks=12, heads=128, cache=amd.fp8, scales="shared")
    call = with_visible(call, torch.rand(4, 12) < 0.7)
    assert check(amd, call, "fast") == ("persistent", "fp8", "fp8", 128, 1)
    listed = call.visible[:, 0, 0] & (call.indices >= 0) & (call.indices < 30)
    assert amd.attentions[0]["kv_indptr"].diff().tolist() == listed.sum(1).tolist()


VIEWS = {
    "sliced": lambda pool: pool[1:3, 2:9],
    "every other slot": lambda pool: pool[::2, ::2],
    "length first": lambda pool: pool[:, :2].transpose(0, 1),
    "shared by the requests": lambda pool: pool[:1].expand(2, -1, -1),
}


@pytest.mark.parametrize("view", VIEWS)
@on_gfx950
def test_views_of_a_cache_are_read_in_place(amd, view):
    pool = torch.full((4, 11, D), math.nan, dtype=BF16)
    cache = VIEWS[view](pool)
    for request in cache:
        request.normal_()
    call = make_call([1, 1])._replace(latent_cache=cache[..., :C], rope_cache=cache[..., C:])
    check(amd, call, want=reference(call))


@on_gfx950
def test_pages_of_one_token_whatever_their_stride(amd):
    pool = torch.randn(10, D).to(BF16)
    parts = {"latent_cache": pool[:, :C].unsqueeze(1), "rope_cache": pool[:, C:].unsqueeze(1)}
    check(amd, make_call([5, 5])._replace(**parts))


@pytest.mark.parametrize("lengths", [[8, 8], [5, 8]])
@on_gfx950
def test_page_numbers_as_torch_reads_them(amd, lengths):
    call = make_call(lengths, paging="table", page_size=4, torch_indexing=True)
    call = call._replace(kv_lens=None) if lengths[0] == 8 else call
    want = reference(call)
    call.kv_indices[::2] -= len(call.latent_cache)
    check(amd, call, want=want)


def test_a_page_that_torch_would_refuse(amd):
    call = make_call([8, 8], paging="table", page_size=4, torch_indexing=True)
    call.kv_indices[3] = 6
    call = with_policy(to_device(call, amd.device), "aiter")
    if amd.device == "cuda":
        assert attention(*call)[0].isnan().all(2).all(1).tolist() == [False, True]
    else:
        with pytest.raises(IndexError, match="page 6 is out of range"):
            attention(*call)


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("lengths", [None, [9, 4, 12]])
@on_gfx950
def test_only_rows_that_see_a_page_outside_the_pool_are_nan(amd, tokens, lengths):
    call = make_call([12] * 3, tokens, paging="table", page_size=4, causal=True)
    call = call._replace(kv_lens=lengths and torch.tensor(lengths), return_lse=tokens == 1)
    call.kv_indices[2], call.kv_indices[4] = 10**6, -1
    want = torch_executor.run(None, call._replace(out_dtype=FP32))
    assert want[0].isnan().any() and not want[0].isnan().all()
    check(amd, call, want=want)


@pytest.mark.parametrize("queries", ["bf16", "fp8"])
@pytest.mark.parametrize(
    "scale, row_scale, kv_scale", [(0.1, 0.5, 0.7), (-0.1, 0.5, -0.7), (0.1, -2, 0), (0, 0, 0.7)]
)
def test_scales_of_any_sign(amd, queries, scale, row_scale, kv_scale):
    call = make_call([9, 0], dtype=amd.fp8 if queries == "fp8" else BF16, cache=amd.fp8)
    kv_scale = torch.tensor([[kv_scale]], dtype=BF16)
    call = call._replace(latent_scale=kv_scale, rope_scale=kv_scale, scale=float(scale))
    assert check(amd, call._replace(row_scale=torch.full((1, 1), float(row_scale))))[1] == queries


@pytest.mark.parametrize("arch", ["gfx942"])
@pytest.mark.parametrize("tokens", [3, 4])
@pytest.mark.parametrize("precision", ["full", "fast"])
def test_the_kernel_that_does_not_scale_its_values(amd, tokens, precision):
    dtype = BF16 if precision == "fast" else amd.fp8
    call = make_call([9, 9], tokens, dtype=dtype, cache=amd.fp8, scales="shared", causal=True)
    assert check(amd, call, precision)[1:] == ("fp8", "fp8", 16, tokens)
    assert amd.attentions[0]["kv_scale"] == 1


def test_a_nan_scale_shows(amd):
    call = make_call([9, 0], cache=amd.fp8, scales="shared")
    call.latent_scale.fill_(math.nan)
    check(amd, call)


@pytest.mark.parametrize("extra", ["rope scale", "no rope scale", "no latent scale", "row scale"])
def test_fp8_queries_are_widened_for_factors_that_aiter_lacks(amd, extra):
    call = make_call([9, 4], dtype=amd.fp8, scales="shared")
    changes = {
        "rope scale": {"rope_scale": torch.tensor([[-2.5]])},
        "no rope scale": {"rope_scale": None},
        "no latent scale": {"latent_scale": None},
        "row scale": {"row_scale": torch.randn(2, 16) / 2},
    }
    assert check(amd, call._replace(**changes[extra]))[1:3] == ("bf16", "fp8")


def test_scales_of_a_bf16_cache(amd):
    check(amd, make_call([9, 4], scales="tensor", out_dtype=FP32, return_lse=True))


def test_queries_of_the_other_fp8_flavour_are_widened(amd):
    other = FP8 if amd.fp8 == FNUZ else FNUZ
    assert check(amd, make_call([9, 4], dtype=other, cache=amd.fp8))[1] == "bf16"


@on_gfx950
def test_queries_in_any_layout_and_left_unchanged(amd):
    call = make_call([9, 4], cache=amd.fp8, scales="shared")
    for layout in "joint", "separate", "unaligned", "columns first":
        q_latent, q_rope = make_call([1, 1], layout=layout)[:2]
        before = q_latent.clone()
        check(amd, call._replace(q_latent=q_latent, q_rope=q_rope, scale=-call.scale))
        assert torch.equal(q_latent, before)


def test_fast_quantizes_the_queries_but_never_the_cache(amd):
    quantized = make_call([30, 9], cache=amd.fp8, scales="shared")
    assert check(amd, quantized)[1:3] == ("bf16", "fp8")
    assert check(amd, quantized, "fast")[1:3] == ("fp8", "fp8")
    assert check(amd, make_call([30, 9]), "fast")[1:3] == ("bf16", "bf16")


def test_fast_with_queries_that_are_all_zero(amd):
    call = make_call([30, 9], cache=amd.fp8, scales="shared")
    check(amd, call._replace(q_latent=call.q_latent * 0, q_rope=call.q_rope * 0), "fast")


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_fast_keeps_a_bad_query_to_its_own_row(amd, value):
    call = make_call([30, 9], cache=amd.fp8, scales="shared")
    call.q_latent[0, 3, 7] = value
    check(amd, call, "fast")


def test_a_nan_in_a_visible_slot_shows(amd):
    call = make_call([9, 4])
    call.rope_cache[1, 2, 5] = math.nan
    check(amd, call)


@pytest.mark.parametrize("lengths, tokens", [([], 1), ([3, 3], 0), ([0, 0], 1)])
def test_nothing_to_read_never_reaches_aiter(amd, lengths, tokens):
    call = make_call(lengths, tokens, paging="indptr")
    out, _ = attention(*with_policy(to_device(call, amd.device), "aiter"))
    assert out.shape == call.q_latent.shape and not out.any() and not amd.log

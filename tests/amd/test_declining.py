"""What AITER cannot do never reaches it, and the user learns the cause and the remedy."""

import sys

import pytest
import torch

from mla_fx.errors import ExecutorError
from mla_fx.lowering.aiter import allow_list, installation
from mla_fx.lowering.attention_problem import describe
from mla_fx.lowering.registry import choose
from mla_fx.ops.attention import attention
from mla_fx.ops.policy import Policy, with_policy
from tests.amd.cases import C, D, check, make_call, with_visible
from tests.amd.stand_in import StandIn
from tests.attention_cases import BF16, FNUZ, FP8, FP16, FP32, MXFP4, assert_right, to_device

on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="an assertion ends a GPU's work")


def refused(call, *words):
    """Forcing AITER raises, and `auto` gets the right answer elsewhere."""
    with pytest.raises(ExecutorError) as error:
        attention(*with_policy(call, "aiter"))
    assert all(word in str(error.value) for word in ("AITER", *words)), error.value
    assert_right(call, attention(*call))


def test_without_an_amd_gpu_aiter_is_not_even_looked_for():
    refused(make_call([5]), "needs an AMD GPU", "use another executor")
    assert installation.find.cache_info().misses == 0


def test_another_amd_gpu(install):
    install("gfx90a", StandIn("gfx942").modules())
    refused(make_call([5]), "not gfx90a", "triton")


def test_not_installed(install):
    install("gfx950", {"aiter": None})
    refused(make_call([5]), "is not installed", "from source")


@pytest.mark.parametrize(
    "source, words",
    [
        ("async def map_aiter(): ...", ("unrelated", "pip uninstall aiter")),
        ("raise OSError('no libamdhip64.so')", ("fails to load", "libamdhip64", "from source")),
    ],
)
def test_a_package_that_is_not_a_working_aiter(install, tmp_path, monkeypatch, source, words):
    (tmp_path / "aiter").mkdir()
    (tmp_path / "aiter/__init__.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    install("gfx950", {"aiter": None})  # so that the import below is undone afterwards
    del sys.modules["aiter"]
    refused(make_call([5]), *words)


@pytest.mark.parametrize(
    "version", ["0.1.19.post2", "0.1.7.post2.dev18", "0.1.20.dev3", "0.1.dev1"]
)
def test_too_old(install, version):
    install("gfx950", StandIn("gfx950", version=version).modules())
    refused(make_call([5]), f"{version} is too old", "v0.1.20")


@pytest.mark.parametrize("version", ["0.1.20", "0.1.20.post1", "0.1.21.dev46+ge404860", "0.2.0"])
def test_recent_enough(install, version):
    install("gfx950", StandIn("gfx950", version=version).modules())
    assert installation.find().version == version


def _prefill(rest, start="q, kv_buffer, o"):
    offsets = "qo_indptr, kv_indptr, kv_indices, kv_last_page_lens, max_seqlen_q"
    return eval(f"lambda {start}, {offsets}, {rest}: None")


@pytest.mark.parametrize(
    "function, change",
    [
        (None, "it is gone"),
        (_prefill("sm_scale=None, logit_cap=0.0", "q, o, kv_buffer"), "start with (q, o,"),
        (_prefill("scale=None, logit_cap=0.0"), "no parameter sm_scale"),
        (_prefill("sm_scale=None, logit_cap=30.0"), "default of logit_cap"),
        (_prefill("window, sm_scale=None, logit_cap=0.0"), "new required parameter window"),
    ],
)
def test_changed_signatures(install, function, change):
    modules = StandIn("gfx950").modules()
    modules["aiter.mla"].mla_prefill_fwd = function
    install("gfx950", modules)
    refused(make_call([5]), "has changed aiter.mla.mla_prefill_fwd", change, "v0.1.20")


def test_a_new_optional_parameter_is_no_change(install):
    modules = StandIn("gfx950").modules()
    modules["aiter.mla"].mla_prefill_fwd = _prefill("window=-1, sm_scale=None, logit_cap=0.0")
    install("gfx950", modules)
    assert isinstance(installation.find(), installation.Aiter)


@pytest.mark.parametrize("aiter", [StandIn("gfx942"), StandIn("gfx950", compute_units=4)])
def test_an_aiter_set_up_for_another_gpu(install, aiter):
    install("gfx950", aiter.modules())
    refused(make_call([5]), "is set up for", "GPU_ARCHS")


@pytest.mark.parametrize("switch", installation.SWITCHES)
def test_switches_that_reroute_aiter_even_after_planning(amd, monkeypatch, switch):
    call = to_device(make_call([5]), amd.device)
    monkeypatch.setenv(switch, "0")
    attention(*call), attention(*with_policy(call, "aiter"))
    monkeypatch.setenv(switch, "1")
    refused(call, switch, "unset")
    refused(to_device(make_call([50]), amd.device), switch, "unset")
    assert len(amd.attentions) == 2


def _bias(shape):
    return make_call([6, 6])._replace(bias=torch.randn(shape))


def _misaligned():
    cache = torch.randn(2 * 6 * D + 1).to(BF16)[1:].view(2, 6, D)
    return make_call([6, 6])._replace(latent_cache=cache[..., :C], rope_cache=cache[..., C:])


def _padded_rows():
    cache = torch.randn(2, 6, D + 64).to(BF16)
    return make_call([6, 6])._replace(latent_cache=cache[..., :C], rope_cache=cache[..., C:D])


UNFIT = {
    "not 256 and 64": lambda fp8: make_call([6], widths=(256, 64)),
    "not 512 and 0": lambda fp8: make_call([6], widths=(512, 0)),
    "reads FP8 as": lambda fp8: make_call([6], cache=FP8 if fp8 == FNUZ else FNUZ),
    "cache in MXFP4": lambda fp8: make_call([6], cache=MXFP4),
    "cache in float16": lambda fp8: make_call([6], dtype=FP16),
    "torch.float32 queries": lambda fp8: make_call([6], dtype=FP32, cache=BF16),
    "coarser than torch.float16": lambda fp8: make_call([6], out_dtype=FP16),
    "one contiguous": lambda fp8: make_call([6], layout="separate"),
    "one row of 576": lambda fp8: _padded_rows(),
    "aligned to 16 bytes": lambda fp8: _misaligned(),
    "not one a token": lambda fp8: make_call([6], cache=fp8, scales="token"),
    "/float/128": lambda fp8: make_call([6], cache=fp8, scales=(128, FP32)),
    "both in one": lambda fp8: make_call([6], cache=fp8, rope=BF16),
    "largest logit": lambda fp8: make_call([6], return_lse=True, return_max_logit=True),
    "cannot add a mask": lambda fp8: _bias([2, 1, 1, 6]),
    "give lengths": lambda fp8: _bias([2, 1, 16, 6]),
    "multiply scores": lambda fp8: make_call([6], keep_scores=torch.rand(1, 1, 1, 6) < 0.5),
    "only mask that differs": lambda fp8: make_call([6], 2, key_starts=torch.tensor([0, 1])),
    "the causal one": lambda fp8: with_visible(
        make_call([6], 2, causal=True), torch.rand(1, 6) < 2
    ),
    "offsets decide": lambda fp8: make_call([6, 6], [1, 2]),
    "as many tokens": lambda fp8: make_call([9, 9], [9, 8], cache=fp8, causal=True),
    "144 heads": lambda fp8: make_call([6], heads=144),
    "5 tokens": lambda fp8: make_call([6], 5, cache=fp8, causal=True),
    "no log-sum-exp": lambda fp8: make_call([6], cache=fp8, return_lse=True),
}


@pytest.mark.parametrize("cause", UNFIT)
def test_problems_off_the_allow_list(amd, cause):
    refused(to_device(UNFIT[cause](amd.fp8), amd.device), cause, "; ")
    assert not amd.log


@pytest.mark.parametrize(
    "cause, requests, heads, slots, step",
    [
        ("4 GiB", 4, 16, 2**20, 2**20),
        ("65535 requests", 2**16, 1, 1, 1),
        ("tokens times padded heads", 2**14, 128, 1, 1),
        ("keys", 2**10, 16, 2**19, 0),
    ],
)
def test_problems_too_large(install, cause, requests, heads, slots, step):
    install("gfx942", StandIn("gfx942").modules())
    cache = torch.empty_strided((requests, slots, D), (step * D, D, 1), dtype=BF16, device="meta")
    q = cache.new_empty(requests, heads, D)
    parts = {"latent_cache": cache[..., :C], "rope_cache": cache[..., C:], "requests": requests}
    call = make_call([1])._replace(q_latent=q[..., :C], q_rope=q[..., C:], **parts)
    assert cause in choose("attention", describe(call), Policy()).passed_over["aiter"]


LARGE = {  # heads, tokens, queries and cache, and the heads of gfx950's kernel that takes them
    "bf16": (16, 1, "bf16", "bf16", 16),
    "bf16 drafts": (128, 2, "bf16", "bf16", 128),
    "FP8": (16, 1, "fp8", "fp8", 16),
    "FP8, padded past a kernel that wraps": (32, 1, "fp8", "fp8", 64),
    "FP8, 2 tokens": (16, 2, "fp8", "fp8", None),
    "bf16 over FP8": (16, 1, "bf16", "fp8", None),
    "prefill": (16, 5, "bf16", "bf16", None),
}


@pytest.mark.parametrize("name", LARGE)
def test_large_caches_reach_only_kernels_with_64_bit_offsets(amd, stand_in, monkeypatch, name):
    heads, tokens, *types, padded = LARGE[name]
    dtype, cache = (amd.fp8 if kind == "fp8" else BF16 for kind in types)
    call = make_call([9, 9], tokens, heads=heads, dtype=dtype, cache=cache, causal=True)
    stand_in.cache_limit = 18 * D * cache.itemsize
    monkeypatch.setattr(allow_list, "CACHE_BYTES", stand_in.cache_limit)
    if padded and amd.arch == "gfx950":
        assert check(amd, call)[3] == padded
    else:
        refused(to_device(call, amd.device), "4 GiB")


def test_auto_leaves_ragged_decodes_to_a_kernel_that_splits_keys(amd):
    def chosen(tokens, picks=None):
        call = to_device(make_call([9, 9], tokens, picks=picks, causal=True), amd.device)
        return choose("attention", describe(call), Policy()).name

    assert chosen([1, 2]) != "aiter" == chosen([9, 5])
    assert chosen(5, picks=4) != "aiter" == chosen(4, picks=4)


@on_the_cpu
def test_a_causal_length_beyond_the_cache_stops_the_call(stand_in):
    beyond = make_call([6, 6], 2, causal=True)._replace(kv_lens=torch.tensor([6, 7]))
    with pytest.raises(RuntimeError, match=r"AITER cannot mask causally.*'triton'"):
        attention(*with_policy(beyond, "aiter"))


@on_the_cpu
@pytest.mark.parametrize("tokens", [1, 2])
def test_auto_never_runs_out_of_room_for_shared_keys(stand_in, monkeypatch, tokens):
    monkeypatch.setattr(allow_list, "MOST_SPARE_KEYS", 40)
    whole = {"kv_indptr": torch.tensor([0, 0, 2]), "kv_stops": torch.tensor([2, 2])}
    call = make_call([16, 16], tokens, paging="indptr", causal=True)._replace(**whole, kv_lens=None)
    assert "same keys" in choose("attention", describe(call), Policy()).passed_over["aiter"]
    with pytest.raises(RuntimeError, match=r"AITER cannot take this many keys.*'triton'"):
        attention(*with_policy(call, "aiter"))


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"requests": 3}, "cannot share 4 tokens"),
        ({"kv_indices": torch.arange(5)}, "cannot share 5 pages"),
        ({"visible": torch.ones(2, 1, 1, 5, dtype=torch.bool)}, "visible has shape"),
    ],
)
def test_shapes_that_disagree(amd, changes, message):
    call = to_device(make_call([6, 6], 2)._replace(**changes), amd.device)
    with pytest.raises(ValueError, match=message):
        attention(*with_policy(call, "aiter"))

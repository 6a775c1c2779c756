"""The stand-in catches the mistakes that AITER would punish, so passing through it means much."""

import pytest
import torch

from mla_fx.formats import dequantize_mxfp4, quantize_mxfp4
from mla_fx.lowering.aiter.settings import gemm_config
from tests.amd.stand_in import BF16, FP8, Abort, StandIn, round_to_mxfp4
from tests.linear_cases import operands
from tests.numerics import relative_error

WORK = "work_meta_data work_indptr work_info_set reduce_indptr reduce_final_map reduce_partial_map"


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


class Decode:
    """A right persistent decode of two requests, written out by hand."""

    def __init__(self, aiter):
        self.aiter = aiter
        layouts = aiter.get_mla_metadata_info_v1(2, 1, 16, BF16, aiter.fp8, False)
        self.work = [torch.zeros(shape, dtype=dtype) for shape, dtype in layouts]
        self.arguments = {
            "q": torch.randn(2, 16, 576).to(BF16),
            "kv_buffer": torch.randn(12, 1, 1, 576).to(aiter.fp8),
            "o": torch.empty(2, 16, 512, dtype=BF16),
            "qo_indptr": ints(0, 1, 2),
            "kv_indptr": ints(0, 3, 10),
            "kv_indices": torch.randperm(12)[:10].int(),
            "kv_last_page_lens": ints(1, 1),
            "max_seqlen_q": 1,
            "sm_scale": 0.1,
            "kv_scale": torch.tensor([0.5]),
            "num_kv_splits": 8,
            **dict(zip(WORK.split(), self.work, strict=True)),
        }

    def plan(self, order=(0, 2, 1, 3, 4, 5), **changes):
        offsets = (self.arguments[n] for n in ("qo_indptr", "kv_indptr", "kv_last_page_lens"))
        keywords = {"max_seqlen_qo": 1, "uni_seqlen_qo": 1, "dtype_kv": self.aiter.fp8, **changes}
        work = (self.work[i] for i in order)
        self.aiter.get_mla_metadata_v1(*offsets, 16, 1, True, *work, **keywords)
        return self

    def run(self, **changes):
        return self.aiter.mla_decode_fwd(**self.arguments | changes)


@pytest.fixture
def decode(arch):
    return Decode(StandIn(arch))


def test_it_computes_from_its_arguments(decode):
    scratch, _ = decode.plan().run()
    given = decode.arguments
    keys = given["kv_buffer"].float().view(-1, 576)[given["kv_indices"][3:]] * 0.5
    want = (given["q"][1].float() @ keys.T * 0.1).softmax(-1) @ keys[:, :512]
    assert relative_error(given["o"][1], want) < 2**-8 and scratch.isnan().all()


def test_a_stale_plan(decode):
    with pytest.raises(Abort, match=r"stale plan.*key offsets"):
        decode.plan().run(kv_indptr=ints(0, 4, 10))


def test_no_plan(decode):
    with pytest.raises(Abort, match="no plan"):
        decode.run()


def test_a_plan_for_other_types(decode):
    with pytest.raises(Abort, match=r"stale plan.*types"):
        decode.plan(dtype_kv=None).run()


def test_buffers_swapped_for_the_planner(decode):
    with pytest.raises(Abort, match="work_indptr has the wrong shape"):
        decode.plan(order=range(6))


def test_buffers_swapped_or_copied_for_the_kernel(decode):
    _, indptr, info_set, *_ = decode.plan().work
    for changes in {"work_indptr": info_set, "work_info_set": indptr}, {"work_indptr": indptr + 0}:
        with pytest.raises(Abort, match=r"stale plan.*buffers"):
            decode.run(**changes)


def test_a_page_size_of_two(decode):
    for mistake in decode.plan().run, decode.plan:
        with pytest.raises(Abort, match="page_size must be 1"):
            mistake(page_size=2)


def test_the_wrong_fp8_flavour(decode, arch):
    (other,) = set(FP8.values()) - {FP8[arch]}
    with pytest.raises(Abort, match="kv_buffer has the wrong type"):
        decode.plan().run(kv_buffer=decode.arguments["kv_buffer"].view(other))


MISTAKES = {
    "kv_scale is missing": {"kv_scale": None},
    "index out of range": {"kv_indices": ints(*range(3, 13))},
    "kv_indices has the wrong type": {"kv_indices": torch.arange(10)},
    "kv_indices has the wrong shape": {"kv_indices": ints(0, 1)},
    "uneven query lengths": {"qo_indptr": ints(0, 2, 2)},
    "wrong max_seqlen_q": {"max_seqlen_q": 2},
    "fewer keys than tokens": {"kv_indptr": ints(0, 0, 10)},
    "num_kv_splits_indptr with a plan": {"num_kv_splits_indptr": ints(0, 8, 16)},
    "no kernel with a log-sum-exp": {"return_lse": True},
    "no kernel for": {"work_meta_data": None},
    "q is not contiguous": {"q": torch.zeros(16, 2, 576, dtype=BF16).transpose(0, 1)},
}


@pytest.mark.parametrize("rule", MISTAKES)
def test_other_mistakes(decode, rule):
    with pytest.raises(Abort, match=rule):
        decode.plan().run(**MISTAKES[rule])


def test_a_cache_whose_offsets_wrap(decode):
    decode.aiter.cache_limit = 12 * 576
    with pytest.raises(Abort, match="wrap"):
        decode.plan().run()


def test_an_abort_is_not_an_exception():
    assert not issubclass(Abort, Exception)


def test_the_gemm_checks_its_arguments(stand_in, arch):
    rule = "MXFP4 is not available" if arch == "gfx942" else "scale loads overrun"
    with pytest.raises(Abort, match=rule):
        stand_in.gemm_a16wfp4(*operands(4, 8, 288), config=gemm_config(4, 8, 288))
    with pytest.raises(Abort, match=rule if arch == "gfx942" else "wrong keys"):
        stand_in.gemm_a16wfp4(*operands(4, 8, 256), config={"BLOCK_SIZE_K": 256})


def test_the_gemm_rounds_activations_by_the_even_rule():
    x = (torch.randn(64, 256) * torch.logspace(-6, 6, 64)[:, None]).to(BF16)
    want = dequantize_mxfp4(*quantize_mxfp4(x, "even"), torch.float64)
    assert torch.equal(round_to_mxfp4(x), want)

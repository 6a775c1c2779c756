"""Python loops over requests become one ragged call."""

import math

import pytest
import torch

from tests.graphs import compile_and_run, error_against_eager
from tests.patterns.latent import NEG, SCALE, B, C, D, H, L, R, attend, rewritten

pytestmark = pytest.mark.usefixtures("on_device")


def merged(fn, *args, items=0, **keywords):
    result = rewritten(fn, *args, fullgraph=True, **keywords)
    assert "loop iterations merged" in result.report.rewrites[0].details
    assert result.ops["_local_scalar_dense"] == items
    return result


def stacked(q, kv, indptr):
    outputs = []
    for i in range(q.shape[0]):
        outputs.append(attend(q[i], kv[indptr[i].item() : indptr[i + 1].item()]))
    return torch.stack(outputs)


@pytest.mark.parametrize(
    "indptr",
    [[0, 7, 8, 90], [5, 5, 40, 41], [0, 30, -20, 500], [50, 10, 30, 90]],
    ids=["plain", "empty request", "negative and past the end", "backwards"],
)
def test_slices_follow_pythons_rules(indptr):
    result = merged(stacked, torch.randn(B, H, D), torch.randn(90, D), torch.tensor(indptr))
    (call,) = result.calls("attention")
    assert call["requests"] == B


def test_one_compilation_serves_other_lengths():
    compiled = torch.compile(stacked, backend="mla_fx", fullgraph=True)
    q, kv = torch.randn(B, H, D), torch.randn(90, D)
    for indptr in map(torch.tensor, ([0, 7, 8, 90], [0, 80, 81, 83])):
        assert error_against_eager(compiled(q, kv, indptr), stacked, q, kv, indptr) < 2e-5
        torch.compiler.set_stance("fail_on_recompile")
    torch.compiler.set_stance("default")


def test_offsets_from_tolist_and_split_pools():
    def f(q, q_rope, latent, rope, indptr):
        offsets, outputs = indptr.tolist(), []
        for i in range(B):
            c, r = latent[offsets[i] : offsets[i + 1]], rope[offsets[i] : offsets[i + 1]]
            scores = (q[i : i + 1] @ c.T + q_rope[i : i + 1] @ r.T) * SCALE
            outputs.append(scores.softmax(-1) @ c)
        return torch.cat(outputs)

    args = torch.randn(B, H, C), torch.randn(B, H, R), torch.randn(90, C), torch.randn(90, R)
    merged(f, *args, torch.tensor([0, 7, 8, 90], dtype=torch.int32))


def test_dense_cache_cut_to_each_length():
    def f(q, kv, lengths):
        return torch.stack([attend(q[i], kv[i, : lengths[i].item()]) for i in range(B)])

    merged(f, torch.randn(B, H, D), torch.randn(B, L, D), torch.tensor([L + 9, -3, 1]))


def test_page_lists_and_log_sum_exp_written_in_place():
    def f(q, pool, indices, indptr):
        out, lse = q.new_zeros(B, H, C), q.new_zeros(B, H)
        for i in range(B):
            kv = pool[indices[int(indptr[i].item()) : int(indptr[i + 1].item())].long(), 0]
            scores = q[i] @ kv.T * SCALE
            lse[i] = scores.exp().sum(-1).log() / math.log(2)
            out[i] = scores.softmax(-1) @ kv[:, :C]
        return out, lse

    indices, indptr = torch.randperm(90)[:50].int(), torch.tensor([0, 7, 8, 50])
    result = merged(f, torch.randn(B, H, D), torch.randn(90, 1, D), indices, indptr)
    assert not result.ops["index"]


def test_pages_with_a_partly_filled_last_one():
    def f(q, pool, indices, indptr, lengths):
        outputs = []
        for i in range(B):
            pages = pool[indices[indptr[i].item() : indptr[i + 1].item()]]
            outputs.append(attend(q[i], pages.flatten(0, 1)[: lengths[i].item()]))
        return torch.stack(outputs)

    tables = torch.randperm(12)[:9], torch.tensor([0, 4, 5, 9]), torch.tensor([29, 3, 32])
    assert not merged(f, torch.randn(B, H, D), torch.randn(12, 8, D), *tables).ops["index"]


def test_the_unused_rest_of_a_page_list_may_hold_anything():
    def f(q, pool, indices, indptr):
        lists = (indices[indptr[i].item() : indptr[i + 1].item()] for i in range(B))
        return torch.stack([attend(q[i], pool.index_select(0, x)) for i, x in enumerate(lists)])

    indices, indptr = torch.tensor([99, 4, 2, 7, 0, 5, -1]), torch.tensor([1, 3, 4, 6])
    merged(f, torch.randn(B, H, D), torch.randn(9, D), indices, indptr)


def ragged_parts(q, kv, qo_indptr, kv_indptr, causal):
    for i in range(B):
        start, stop = qo_indptr[i].item(), qo_indptr[i + 1].item()
        keys = kv[kv_indptr[i].item() : kv_indptr[i + 1].item(), 0].float()
        scores = (q[start:stop].float().permute(1, 0, 2) * SCALE) @ keys.T
        if causal:
            n, k = scores.shape[1:]
            last_seen = torch.arange(n, device=q.device)[:, None] + k - n
            scores = scores.masked_fill(torch.arange(k, device=q.device) > last_seen, NEG)
        yield start, stop, (scores.softmax(-1) @ keys[:, :C]).permute(1, 0, 2).to(q.dtype)


def ragged_inputs(dtype):
    offsets = torch.tensor([1, 4, 5, 10]), torch.tensor([0, 7, 9, 90])  # two tokens have no owner
    return torch.randn(11, H, D).to(dtype), torch.randn(90, 1, D).to(dtype), *offsets


@pytest.mark.parametrize("causal", [False, True])
def test_ragged_queries_concatenated_read_only_the_row_count(causal):
    def f(*args):
        return torch.cat([out for _, _, out in ragged_parts(*args, causal)])

    merged(f, *ragged_inputs(torch.bfloat16), dtype=torch.bfloat16, items=1, codegen=True)


def test_a_request_without_keys_is_zero_and_one_with_too_few_is_nan():
    def f(*args):
        return torch.cat([out for _, _, out in ragged_parts(*args, True)])

    q, kv, qo_indptr, _ = ragged_inputs(torch.float32)
    output = merged(f, q, kv, qo_indptr, torch.tensor([0, 0, 9, 11]), items=1).output
    assert (output[:3] == 0).all()
    assert output[4:7].isnan().all()


@pytest.mark.skipif(torch.__version__ < "2.12", reason="Dynamo cannot trace the write")
def test_ragged_queries_written_in_place():
    def f(q, *args):
        result = torch.full((11, H, C), 7.0, device=q.device)
        for start, stop, out in ragged_parts(q, *args, True):
            result[start:stop] = out
        return result

    merged(f, *ragged_inputs(torch.float32), codegen=True)


def test_ragged_results_that_are_used_one_by_one():
    def f(*args):
        return [out * 2 for _, _, out in ragged_parts(*args, False)]

    merged(f, *ragged_inputs(torch.float32), items=2 * B, codegen=True)


def test_queries_computed_inside_the_loop():
    def f(x, weight, kv):
        return torch.stack([attend(x[i] @ weight, kv[i]) for i in range(B)])

    merged(f, torch.randn(B, H, 9), torch.randn(9, D) / 3, torch.randn(B, L, D), products=B)


@pytest.mark.parametrize("spelling", ["read", "computed", "projected"])
def test_a_loop_over_heads_reads_the_cache_once(spelling):
    def f(q, kv, up):
        outputs = []
        for h in range(H):
            if spelling == "projected":
                keys, values = (kv[..., :C] @ up[h]).split([D, 8], -1)
                outputs.append((q[:, h, None] @ keys.mT * SCALE).softmax(-1) @ values)
            else:
                own = q[:, h, None]
                outputs.append(attend(own if spelling == "read" else own.sin(), kv))
        return torch.cat(outputs, 1)

    args = torch.randn(B, H, D), torch.randn(B, 200, D), torch.randn(H, C, D + 8) / C**0.5
    (call,) = merged(f, *args, products=2 * (spelling == "projected")).calls("attention")
    assert (call["requests"], *call["q_latent"].meta["val"].shape[:2]) == (B, B, H)


@pytest.mark.parametrize("step", [2, 3, 0], ids=["causal", "with gaps", "each from the start"])
def test_a_loop_over_chunks_of_queries(step):
    def f(q, kv):
        outputs = []
        for n in range(3):
            last_seen = torch.arange(2, device=q.device)[:, None, None] + 5 + step * n
            scores = q[:, 2 * n : 2 * n + 2] @ kv[:, None].mT * SCALE
            hidden = torch.arange(L, device=q.device) > last_seen
            outputs.append(scores.masked_fill(hidden, NEG).softmax(-1) @ kv[:, None, :, :C])
        return torch.cat(outputs, 1)

    (call,) = merged(f, torch.randn(B, 6, H, D), torch.randn(B, L, D)).calls("attention")
    assert (call["requests"], call["causal"]) == (B, step != 3)


def test_heads_that_scale_the_cache_differently_keep_their_own_scales():
    def f(q, kv, scales):
        return torch.stack([attend(q[h], kv * scales[h]) for h in range(2)])

    args = torch.randn(2, H, D), torch.randn(L, D), torch.rand(2, L, 1)
    rewritten(f, *args, count=2)


def test_iterations_that_differ_stay_apart():
    def f(q, kv):
        return torch.stack([attend(q[i] * (i + 1), kv[i]) for i in range(B)])

    rewritten(f, torch.randn(B, H, D), torch.randn(B, L, D), count=B)


def test_iterations_that_need_each_other_stay_apart():
    def f(q, kv):
        for i in range(B):
            q = torch.cat([attend(q, kv[i]), q[:, C:]], -1)
        return q

    rewritten(f, torch.randn(H, D), torch.randn(B, L, D), count=B)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_branch_on_the_offsets_points_to_tracing_by_example(fullgraph):
    def f(q, kv, indptr):
        out = q.new_zeros(B, H, C)
        for i in range(B):
            start, stop = indptr[i].item(), indptr[i + 1].item()
            if start < stop:
                out[i] = attend(q[i], kv[start:stop])
        return out

    args = torch.randn(B, H, D), torch.randn(90, D), torch.tensor([0, 7, 7, 90])
    report = compile_and_run(f, *args, fullgraph=fullgraph).report
    assert any("mla_fx.compile" in miss.reason for miss in report.misses), report

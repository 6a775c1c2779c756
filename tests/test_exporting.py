"""Export, rewrite, save, and load in a fresh process."""

import io
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers

import mla_fx
from tests.graphs import Function
from tests.models.families import CACHE, small_model
from tests.numerics import relative_error
from tests.patterns.latent import C, H, R, attend, live

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]


class Decoder(torch.nn.Module):
    """An expanded cache under SDPA, an absorbed one with lengths, and an MXFP4 linear."""

    def __init__(self):
        super().__init__()
        self.up = torch.nn.Linear(C, H * 2 * 16, bias=False)
        codes, scales = mla_fx.ops.quantize_mxfp4(torch.randn(24, C))
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales)

    def forward(self, q, kv, lengths):
        k, v = self.up(kv[..., :C]).view(*kv.shape[:2], H, 32).transpose(1, 2).chunk(2, -1)
        allowed = live(kv, lengths)
        first = F.scaled_dot_product_attention(q[:, :, None, :16], k, v, allowed[:, None])
        nibbles = torch.stack([self.codes & 15, self.codes >> 4], -1).flatten(1).long()
        factors = torch.exp2(self.scales.float() - 127).repeat_interleave(32, 1)
        weight = torch.tensor(E2M1, device=q.device)[nibbles] * factors
        return first, F.linear(attend(q, kv, allowed), weight)


def inputs(batch, length, device):
    with torch.device(device):
        q, kv = torch.randn(batch, H, C + R), torch.randn(batch, length, C + R)
        return q, kv, torch.arange(batch) + 5


def exported(model, dynamic):
    batch, length = torch.export.Dim("batch"), torch.export.Dim("length")
    shapes = ({0: batch}, {0: batch, 1: length}, {0: batch}) if dynamic else None
    return torch.export.export(model, inputs(3, 50, model.codes.device), dynamic_shapes=shapes)


def error(got, want):
    return max(map(relative_error, got, want))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_saved_program_runs_in_a_fresh_process(tmp_path, dynamic, device):
    model = Decoder().to(device)
    original = exported(model, dynamic)
    before = str(original.graph)
    program, report = mla_fx.rewrite_exported(original)
    assert [r.kind for r in report.rewrites] == [
        "mla_attention",
        "mla_attention",
        "mxfp4_linear",
    ], report
    assert "aten.exp." not in str(program.graph)
    assert str(original.graph) == before
    args = inputs(5, 77, device) if dynamic else inputs(3, 50, device)
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save(args, tmp_path / "args.pt")
    script = (
        "import sys, torch, mla_fx; folder = sys.argv[1];"
        "model = torch.export.load(f'{folder}/model.pt2').module();"
        "torch.save(model(*torch.load(f'{folder}/args.pt')), f'{folder}/out.pt')"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert error(torch.load(tmp_path / "out.pt"), model(*args)) < 2e-5


@pytest.mark.sweep
def test_an_aotinductor_package_runs_from_python(tmp_path, device):
    model, args = Decoder().to(device), inputs(3, 50, device)
    program, _ = mla_fx.rewrite_exported(exported(model, dynamic=False))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    assert error(torch._inductor.aoti_load_package(path)(*args), model(*args)) < 2e-5


def test_bad_input():
    with pytest.raises(TypeError, match="not a Decoder"):
        mla_fx.rewrite_exported(Decoder())
    program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))
    with pytest.raises(ValueError, match="epilogue_fusion"):
        mla_fx.rewrite_exported(program, {"epilogue_fusion": False})
    with pytest.raises(RuntimeError, match="nothing was rewritten"):
        mla_fx.rewrite_exported(program, {"mla_fx.strict": True})


def saved_and_loaded(module, *args):
    program, report = mla_fx.rewrite_exported(torch.export.export(module, args))
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file).module(), report


def test_an_unfused_softmax_runs_over_no_keys():
    def f(s):
        return s.softmax(1), s.log_softmax(1), s.logsumexp(1)

    shapes = (({1: torch.export.Dim("keys")},),)
    program = torch.export.export(Function(f), (torch.randn(3, 5, 2),), dynamic_shapes=shapes)
    module = mla_fx.rewrite_exported(program)[0].module()
    for s in torch.randn(3, 0, 2), torch.randn(3, 7, 2) - 200:
        torch.testing.assert_close(module(s), f(s))


def test_every_kind_of_clamp():
    def f(x):
        bounded = x.clamp(-1, 1), x.clamp_min(0), x.clamp_max(x[0]), x.clamp(x[0], x[0] + 1)
        return *bounded, F.normalize(x), F.hardtanh(x), F.relu6(x), F.hardswish(x), x.clip(max=0)

    x = torch.randn(3, 4)
    torch.testing.assert_close(saved_and_loaded(Function(f), x)[0](x), f(x))


@pytest.mark.parametrize("packed", [False, True])
def test_a_decode_step_of_deepseek_with_experts_runs_with_gradients_enabled(packed):
    def step(token, *past):
        cache = transformers.DynamicCache(config=model.config)
        cache.update(*past, 0)
        return model(token, **{CACHE: cache}).logits

    model = small_model("deepseek_v3", num_hidden_layers=1, first_k_dense_replace=0)
    if packed:
        mla_fx.nn.convert_linears(model)
    args = torch.randint(128, (2, 1)), torch.randn(2, 1, 30, 512), torch.randn(2, 1, 30, 64)
    loaded, report = saved_and_loaded(Function(step, model), *args)
    assert ["absorbed" in rewrite.details for rewrite in report.rewrites] == [True]
    with torch.enable_grad():
        got = loaded(*args)
    assert relative_error(got.detach(), step(*args)) < 2e-5


def test_attention_in_a_branch():
    def branch(q, kv):
        return (q @ kv.transpose(1, 2) * 0.1).softmax(-1) @ kv

    def f(q, kv):
        return torch.cond(q.sum() > 0, branch, lambda q, kv: branch(-q, kv), (q, kv))

    q, kv, _ = inputs(3, 20, "cpu")
    loaded, report = saved_and_loaded(Function(f), q, kv)
    assert len(report.rewrites) == 2
    assert all(relative_error(loaded(x, kv), f(x, kv)) < 2e-5 for x in (q, -q))

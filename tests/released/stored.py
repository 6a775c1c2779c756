"""Programs and weights as a release stored them.

`python stored.py FOLDER`, with that release on the path and the oldest torch, writes a folder.
"""

import pathlib
import sys

import torch
from safetensors.torch import save_file

import mla_fx


class Decode(torch.nn.Module):
    def forward(self, q, pages, scale, table, lengths):
        kv = pages[table].flatten(1, 2).float() * scale
        hidden = torch.arange(kv.shape[1]) >= lengths[:, None, None]
        scores = (q @ kv.mT / 7).masked_fill(hidden, -torch.inf)
        return scores.softmax(-1) @ kv[..., :32], scores.logsumexp(-1)

    def inputs(self):
        pages = torch.randn(5, 4, 48).to(torch.float8_e4m3fn)
        indices = torch.tensor([[4, 0], [1, 3]]), torch.tensor([8, 5])
        return torch.randn(2, 3, 48), pages, torch.tensor(0.5), *indices


class Layer(torch.nn.Module):
    def forward(self, x, codes, scales, bias):
        return (x @ mla_fx.formats.dequantize_mxfp4(codes, scales, x.dtype).T + bias,)

    def inputs(self):
        return torch.randn(3, 64), *mla_fx.ops.quantize_mxfp4(torch.randn(6, 64)), torch.randn(6)


PROGRAMS = {"decode": Decode(), "layer": Layer()}


def store(folder):
    folder.mkdir()
    for name, module in PROGRAMS.items():
        program, report = mla_fx.rewrite_exported(torch.export.export(module, module.inputs()))
        assert report.rewrites, report
        for node in program.graph.nodes:
            node.meta = {"val": node.meta.get("val")}  # the rest names the writer's files
        torch.export.save(program, folder / f"{name}.pt2")
    layer, x = mla_fx.nn.MXFP4Linear.from_linear(torch.nn.Linear(64, 6)), torch.randn(3, 64)
    save_file(layer.state_dict(), folder / "weights.safetensors")
    save_file({"x": x, "y": layer(x)}, folder / "answers.safetensors")


if __name__ == "__main__":
    with torch.no_grad():
        store(pathlib.Path(sys.argv[1]))

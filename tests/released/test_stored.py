"""What each release stored still loads, and gives the same answers."""

import pathlib

import pytest
import torch
from safetensors.torch import load_file

from mla_fx.nn import MXFP4Linear
from tests.released.stored import PROGRAMS

pytestmark = pytest.mark.parametrize(
    "folder", sorted(pathlib.Path(__file__).parent.glob("format*")), ids=lambda path: path.name
)


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_exported_program(folder, name):
    program, args = torch.export.load(folder / f"{name}.pt2"), PROGRAMS[name].inputs()
    assert "torch.ops.mla_fx." in str(program.graph)
    torch.testing.assert_close(program.module()(*args), PROGRAMS[name](*args), atol=1e-4, rtol=1e-4)


def test_a_state_dict(folder):
    layer, answers = MXFP4Linear(64, 6), load_file(folder / "answers.safetensors")
    layer.load_state_dict(load_file(folder / "weights.safetensors"))
    torch.testing.assert_close(layer(answers["x"]), answers["y"])

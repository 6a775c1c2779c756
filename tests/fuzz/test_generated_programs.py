import pathlib
import subprocess
import sys

import pytest

from mla_fx.torch_internals import data_sizes
from tests.fuzz.campaign import KINDS, judge

pytestmark = pytest.mark.usefixtures("on_device")

# Seeds that are only traced, for each kind; and one of each other way, for kinds as they fall.
COUNTS = {"Bounds": 8, "OddRows": 8, "Spelling": 8, "Mutation": 8}
COUNTS |= {"Linear": 4, "Magnitudes": 4, "Results": 4, "Ragged": 2, "Routed": 8, "Projected": 6}
COUNTS |= {"Indexer": 8, "Picked": 8, "Gathered": 4, "Blocks": 4}
CASES = [([name], seed) for name, count in COUNTS.items() for seed in range(21, 21 + count)]
CASES += [(list(COUNTS), seed) for seed in (0, 3, 7, 10, 13, 17, 20)]
CASES += [([name], seed) for name in ("Branches", "Collected") for seed in range(6)]


@pytest.mark.parametrize(
    ("names", "seed"), CASES, ids=[f"{n[0] if len(n) == 1 else 'any'}-{s}" for n, s in CASES]
)
@pytest.mark.sweep
def test_a_program_agrees_with_eager(names, seed):
    if names == ["Ragged"] and data_sizes.IS_NEEDED:
        pytest.skip("without our backend, this torch compiles no softmax over an empty slice")
    verdict = judge(seed, [KINDS[name] for name in names])
    assert verdict.fault is None, "\n".join(verdict.fault)


@pytest.mark.sweep
def test_graphs_without_attention_pass_through():
    """In a process of its own, since importing PyTorch's samples freezes its global flags."""
    pytest.importorskip("expecttest")
    command = [sys.executable, "-m", "tests.fuzz.campaign", "0", "24", "--kinds", "Operator"]
    root = pathlib.Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0 and "all: 24 programs" in done.stdout, done.stdout + done.stderr

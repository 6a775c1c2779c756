"""The search and its files. Times are made up, so no test depends on the machine's speed."""

import concurrent.futures
import json

import pytest
import torch

from mla_fx import disk_cache
from mla_fx.lowering import dispatch
from mla_fx.lowering.registry import planned
from mla_fx.lowering.triton import autotune
from tests.linear_cases import BF16, TOLERANCE, operands, reference
from tests.numerics import relative_error

pytest.importorskip("triton")

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MLA_FX_CACHE_DIR", str(tmp_path / "cache"))
    planned.cache_clear()
    return tmp_path / "cache"


@pytest.fixture
def searches(monkeypatch):
    """Each candidate is its own time."""
    made = []
    monkeypatch.setattr(autotune, "measure", lambda times, *_: made.append(times) or list(times))
    return made


def search(times=(3.0, 1.0, 2.0), problem="problem"):
    return autotune.fastest(problem, times, None, CPU)


def test_the_fastest_is_remembered_for_its_problem_and_candidates(searches):
    assert [search(), search(), len(searches)] == [1, 1, 1]
    assert [search(problem="other"), search((3.0, 2.0, 1.0)), len(searches)] == [1, 2, 3]


def test_the_first_candidate_wins_within_the_noise(searches):
    assert search((1.0, 0.99)) == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: b"",
        lambda text: text[:20].encode(),
        lambda text: b"\xff\xfe\x00",
        lambda text: b"[1]",
        lambda text: json.dumps({**json.loads(text), "best": 3}).encode(),
        lambda text: json.dumps({**json.loads(text), "best": "0"}).encode(),
        lambda text: json.dumps({"key": "another problem", "best": 0}).encode(),
    ],
)
def test_a_damaged_file_causes_one_new_search(damage, searches, folder):
    search()
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_text()))
    assert [search(), search(), len(searches)] == [1, 1, 2]


def test_readers_never_see_half_a_file(folder):
    def write_then_read(_):
        disk_cache.remember("k", best=1, seconds=[0.5] * 5000)
        return disk_cache.recall("k").get("best")

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_then_read, range(40))) == {1}
    assert [path.suffix for path in folder.iterdir()] == [".json"]


def test_a_folder_that_cannot_be_written_costs_only_a_warning(searches, folder):
    folder.write_text("a file in the folder's place")
    with pytest.warns(UserWarning, match="MLA_FX_CACHE_DIR"):
        assert search() == 1
    assert folder.read_text() == "a file in the folder's place"


def tuned_linear(*args):
    return torch.ops.mla_fx.linear(*args, executor="triton", autotune=True)


def test_a_tuned_linear_is_right_and_changes_no_input(device, folder, monkeypatch):
    monkeypatch.setattr(autotune, "ROUNDS", 1)
    args = operands(3, 24, 256, device=device)
    before = [arg.clone() for arg in args]
    assert relative_error(tuned_linear(*args), reference(*args)) < TOLERANCE[BF16]
    assert all(map(torch.equal, args, before))

    (path,) = folder.iterdir()
    record = json.loads(path.read_text())
    assert len(record["seconds"]) > 1 and min(record["seconds"]) > 0
    path.write_text(json.dumps({**record, "best": 1}))
    planned.cache_clear()
    known = []
    monkeypatch.setattr(dispatch, "planned", lambda _: known)
    assert relative_error(tuned_linear(*args), reference(*args)) < TOLERANCE[BF16]
    ((_, plan),) = known
    assert plan.schedule.tiling == plan.candidates()[1]


@pytest.mark.gpu
def test_the_search_waits_until_a_capture_is_over(folder):
    args = operands(3, 24, 256, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = tuned_linear(*args)
    graph.replay()
    assert relative_error(out, reference(*args)) < TOLERANCE[BF16]
    assert not folder.exists()
    tuned_linear(*args)
    assert len(list(folder.iterdir())) == 1

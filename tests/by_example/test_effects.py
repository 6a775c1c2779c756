"""Nothing that a trace has seen is baked in, and each side effect happens as in eager."""

import random
import types
import warnings
from unittest import mock

import pytest
import torch

import mla_fx
from mla_fx.by_example import compiled as calls
from tests.by_example.runs import LENGTHS, C, H, agree, attend, decode, graphs_run_as_they_are, run

pytestmark = [
    pytest.mark.usefixtures("on_device"),
    pytest.mark.filterwarnings("ignore::mla_fx.MlaFxWarning"),
]

FACTOR = 2.0


@pytest.fixture(autouse=True)
def graphs():
    with graphs_run_as_they_are() as modules:
        yield modules


def scaled(x, ends, factor=1.0):
    """A loop that branches, and that is quick to trace."""
    out = torch.zeros_like(x)
    for i in range(len(x)):
        if ends[i].item() < ends[i + 1].item():
            out[i] = x[i] * factor
    return out


def inputs(*ends):
    return torch.randn(3, 2), torch.tensor(ends or (0, 4, 4, 9))


def test_arguments_globals_closures_and_attributes_may_change(monkeypatch):
    settings, numbers, shift = types.SimpleNamespace(factor=1.0), {"factor": [1.0]}, torch.zeros(2)

    def f(x, ends, own):
        return scaled(x, ends, FACTOR * own * settings.factor * numbers["factor"][0]) + shift

    compiled, args = mla_fx.compile(f), inputs()
    agree(compiled(*args, 1.0), f(*args, 1.0))
    monkeypatch.setitem(globals(), "FACTOR", 3.0)
    agree(compiled(*args, 1.0), f(*args, 1.0))
    settings.factor = 5.0
    agree(compiled(*args, 1.0), f(*args, 1.0))
    numbers["factor"][0] = 7.0
    agree(compiled(*args, 1.0), f(*args, 1.0))
    agree(compiled(*args, own=2.0), f(*args, 2.0))
    shift = torch.ones(2)  # a tensor is an input of the graph
    agree(compiled(*args, own=2.0), f(*args, 2.0))
    assert calls.by_example_of(compiled).traces == 5


def test_a_module_keeps_its_state_and_its_hooks(graphs):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(2))

        @property
        def factor(self):
            return 2.0 if self.training else 3.0

        def forward(self, x, ends):
            for n in range(len(self.layers)):
                x = scaled(self.layers[n](x), ends, self.factor)
            return x

    model, args = Layer(), inputs()
    compiled = mla_fx.compile(model)
    assert list(compiled.parameters()) == list(model.parameters())
    for change in (model.train, compiled.eval, model.layers[0].weight.neg_):
        change()
        agree(compiled(*args), model(*args))
    assert len(graphs) == 2
    model.layers[1].register_forward_hook(lambda module, args, result: result + 1)
    agree(compiled(*args), model(*args))


def test_a_write_happens_once_whichever_way_a_branch_goes():
    def f(x, ends, seen):
        seen += 1
        if ends[-1].item() + seen[0].item() > 10:
            x.mul_(2)
        return scaled(x, ends), seen

    counters = torch.zeros(1, dtype=torch.int64)
    result = run(f, [(*inputs(0, 1, 1, last), counters) for last in (5, 20, 9, 10)])
    assert result.traces == 2


def test_arguments_that_share_memory():
    def f(x, ends, other):
        other += 1
        return scaled(x, ends)

    compiled, (x, ends) = mla_fx.compile(f), inputs()
    for share in (torch.clone, lambda x: x, lambda x: x[:], torch.clone):
        ours, theirs = x.clone(), x.clone()
        agree(compiled(ours, ends, share(ours)), f(theirs, ends, share(theirs)))
        agree(ours, theirs)


@pytest.mark.parametrize(
    "effect", ["print(i)", "log.append(i)", "state.count += 1", "next(counter)"]
)
def test_python_effects_happen_in_each_iteration(effect, capsys):
    source = f"""def f(x, ends):
        for i in range(3):
            if ends[i].item() == ends[i + 1].item():
                x[i] = 0
                {effect}
        return x"""
    found = []
    for wrap in (mla_fx.compile, lambda f: f):
        names = {"log": [], "state": types.SimpleNamespace(count=0), "counter": iter(range(9))}
        exec(source, names)
        function = wrap(names["f"])
        for ends in ((0, 1, 2, 3), (0, 0, 2, 2), (1, 1, 1, 1)):
            function(*inputs(*ends))
        found.append((names["log"], names["state"], [*names["counter"]], capsys.readouterr().out))
    assert found[0] == found[1]


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), random.random], ids=["torch", "Python"])
def test_random_numbers_are_eagers(draw):
    def f(x, ends):
        return scaled(x, ends) * draw()

    found, args = [], inputs()
    for function in (mla_fx.compile(f), f):
        torch.manual_seed(1)
        random.seed(1)
        found.append([function(*args) for _ in range(2)])
    agree(*found)


def test_gradients_and_inference_mode(graphs):
    compiled, (x, ends) = mla_fx.compile(scaled), inputs()
    with torch.enable_grad():
        compiled(x.requires_grad_(), ends).sum().backward()
    agree(x.grad, scaled(torch.ones_like(x), ends))
    assert not graphs
    with torch.inference_mode():
        args = inputs()
        agree(compiled(*args), scaled(*args))
    assert len(graphs) == 1


@pytest.mark.parametrize("inside", [False, True])
def test_a_failing_assert_raises_after_the_writes_before_it(inside):
    def f(x, ends):
        assert inside or ends[1].item() >= 0, "negative"
        for i in range(len(x)):
            assert ends[i].item() >= 0, f"negative at {i}"
            x[i] = 1
        return x

    compiled = mla_fx.compile(f)
    compiled(*inputs())
    for _ in range(2):
        x, ends = inputs(0, -1, 4, 5)
        with pytest.raises(AssertionError, match="negative"):
            compiled(x, ends)
        assert (x == 1).all(1).tolist() == [inside, False, False]
    assert calls.by_example_of(compiled).traces == 1


def test_beyond_the_limit_it_runs_as_it_is_and_warns_once(monkeypatch):
    def f(x, ends):
        return x * [1, 2, 3, 4][ends[0].item()]

    monkeypatch.setattr(calls, "MOST_TRACES", 2)
    result = run(f, [inputs(n) for n in (0, 1, 2, 3, 1)])
    assert result.traces == 2
    assert ["runs it as it is" in text for text in result.warnings] == [True]


def test_all_conditions_of_all_traces_are_read_at_once():
    def f(x, ends):
        assert ends[0].item() == 0 and ends[1].item() >= 0
        return scaled(x, ends) if ends[-1].item() > 5 else -x

    compiled, reads = mla_fx.compile(f), []
    for last in (9, 4):
        compiled(*inputs(0, 4, 4, last))

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            reads.extend({func.__name__} & {"item", "tolist", "__bool__", "cpu"})
            return func(*args, **(kwargs or {}))

    args, settings = inputs(), calls.tracing.settings()
    with mock.patch.object(calls.tracing, "settings", lambda: settings), Counting():
        compiled(*args)
    assert reads == ["tolist"]


def test_an_index_that_a_branch_keeps_in_range():
    def f(x, ends):
        if ends.max().item() < len(x) and x[ends].sum() < 100:
            return x[ends]
        return x

    def g(x, ends):
        return x * 2 if (n := ends[1].item()) < len(x) and x[n].sum() < 100 else x

    assert run(f, [inputs(0, 2), inputs(0, 7)]).traces == 2
    run(g, [inputs(0, 2), inputs(0, 7)])


def test_a_failure_names_its_cause_and_its_line():
    def f(q, pool, ends):
        out = q.new_zeros(len(q), H, C)
        for i in range(len(q)):
            out[i] = attend(q[i], pool[: ends[i + 1].item()])
            print(end="")
        return out

    (miss,) = mla_fx.explain(mla_fx.compile(f))(*decode(LENGTHS[0])).misses
    assert "it calls `print`" in miss.reason
    assert miss.source == f"{__file__}:{f.__code__.co_firstlineno + 4}"
    with pytest.raises(mla_fx.NothingRewritten, match="print"), warnings.catch_warnings():
        mla_fx.compile(f, options={"mla_fx.strict": True})(*decode(LENGTHS[0]))

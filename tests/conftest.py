import gc
import importlib.util
import os
import tempfile

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before any kernel is imported
    if importlib.util.find_spec("triton"):
        from tests.interpreter import skip_repeated_work

        skip_repeated_work()

# torch lists the functions that heed a default device once. If `from_pretrained` came first, it
# would list transformers' stand-in for `linspace`.
with torch.device("cpu"):
    torch.empty(0)

os.environ["MLA_FX_CACHE_DIR"] = (_cache := tempfile.TemporaryDirectory()).name

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption(
        "--default-device", action="store_true", help="set one on a CPU too, as tests on a GPU do"
    )


def pytest_collection_finish():
    gc.freeze()  # Dynamo collects often, and would walk every imported module each time


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def on_device(device, monkeypatch, pytestconfig):
    """Tensors are made on the GPU where there is one, so the same tests reach the kernels."""
    if device == "cpu" and not pytestconfig.getoption("default_device"):
        yield
        return
    # Under a default device, torch 2.11 breaks the graph at this method's Python wrapper.
    monkeypatch.delattr(torch.Tensor, "unflatten")
    torch._dynamo.trace_rules.get_tensor_method.cache_clear()  # an earlier test may have filled it
    with torch.device(device):
        yield


@pytest.fixture
def fresh_plans():
    """For settings that a plan reads only when it is made."""
    from mla_fx.lowering.device import gpu
    from mla_fx.lowering.registry import planned

    def forget():
        for cache in planned, gpu:
            cache.cache_clear()

    forget()
    yield forget
    forget()


@pytest.fixture(params=["Gluon off", "sm80"])
def portable(request, monkeypatch, fresh_plans):
    """The kernels of other GPUs, on this one."""
    if request.param == "Gluon off":
        monkeypatch.setenv("MLA_FX_GLUON", "0")
    elif torch.version.hip:
        pytest.skip("needs an NVIDIA GPU")
    else:
        monkeypatch.setenv("TRITON_OVERRIDE_ARCH", request.param)


@pytest.fixture(autouse=True)
def fresh_state():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield

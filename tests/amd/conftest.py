import contextlib
import inspect
import sys
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from mla_fx.lowering.aiter import buffers, installation
from mla_fx.lowering.device import gpu
from mla_fx.lowering.registry import planned
from tests.amd.stand_in import FP8, StandIn


class Amd(NamedTuple):
    """An AMD GPU with AITER, or any device with the stand-in, and the calls that reached it."""

    arch: str
    device: str
    log: list
    is_real: bool

    @property
    def fp8(self):
        return FP8[self.arch]

    def calls(self, *functions):
        """Each call's arguments by name."""
        return [arguments for name, arguments in self.log if name in functions]

    @property
    def plans(self):
        return self.calls("get_mla_metadata_v1")

    @property
    def attentions(self):
        return self.calls("mla_decode_fwd", "mla_prefill_fwd")


@pytest.fixture(autouse=True)
def forget_aiter():
    def forget():
        installation.find.cache_clear()
        planned.cache_clear()
        buffers.CACHE.recent.clear()

    forget()
    yield
    forget()


@pytest.fixture(autouse=True)
def one_thread():
    """The tensors are tiny, and on a busy machine a thread pool makes each op wait."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@contextlib.contextmanager
def _installed(arch, modules):
    # Not patch.dict, which would also forget every module that is imported meanwhile.
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in sys.modules if name.split(".")[0] == "aiter"]:
            patch.delitem(sys.modules, name)
        for name, module in modules.items():
            patch.setitem(sys.modules, name, module)
        patch.setattr(installation, "architecture", lambda device: arch)
        yield


@pytest.fixture
def install():
    """`install(arch, modules)` makes any device an AMD GPU, and those modules its AITER."""
    with contextlib.ExitStack() as stack:
        yield lambda arch, modules: stack.enter_context(_installed(arch, modules))


@pytest.fixture(params=list(FP8))
def arch(request):
    return request.param


@pytest.fixture
def stand_in(arch, install, device):
    stand_in = StandIn(arch, gpu(torch.empty(0, device=device).device).multiprocessors)
    install(arch, stand_in.modules())
    return stand_in


@pytest.fixture
def amd(request, arch, device):
    """The real AITER where it can run on a GPU of this architecture, else the stand-in."""
    first = torch.device("cuda", 0)
    real = device == "cuda" and installation.architecture(first) == arch
    real = real and isinstance(installation.aiter_for(first), installation.Aiter)
    if not real:
        installation.find.cache_clear()
        request.getfixturevalue("stand_in")
    aiter, log = installation.find(), []

    def logged(name):
        function = getattr(aiter, name)

        def call(*args, **keywords):
            arguments = inspect.signature(function).bind(*args, **keywords)
            arguments.apply_defaults()
            log.append((name, arguments.arguments))
            return function(*args, **keywords)

        return call

    watched = aiter._replace(**{name: logged(name) for name in installation.SIGNATURES})
    with mock.patch.object(installation, "find", lambda: watched):
        yield Amd(arch, device, log, real)

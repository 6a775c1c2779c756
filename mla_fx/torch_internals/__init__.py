"""Every use of PyTorch's private interfaces, which change between releases. Here: Inductor's."""

import contextlib
import functools
import hashlib
import math
import pathlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, GraphModule

from mla_fx.torch_internals import compilation, data_sizes

# Runs for inference too, on functional ATen, and before Inductor's own attention patterns.
HOOK = "joint_custom_pre_pass"

Allocator = Callable[[], torch.Tensor]


class InductorPass(CustomGraphPass):
    """Runs the user's own passes and then ours; torch 2.11 takes only one at the hook."""

    def __init__(
        self, ours: Callable[[Graph], None], identity: str, theirs: Any, minds_breaks: bool = False
    ) -> None:
        theirs = theirs if theirs is not None else getattr(torch._inductor.config, HOOK)
        listed = theirs if isinstance(theirs, list | tuple) else [theirs] * (theirs is not None)
        # Of two mla_fx passes, the later one's options count.
        self.theirs: list[Any] = [
            other
            for item in listed
            for other in (item.theirs if isinstance(item, InductorPass) else [item])
        ]
        self.ours = ours
        self.identity = identity
        self.minds_breaks = minds_breaks  # it treats a graph that ends in a break differently

    def __call__(self, graph: Graph) -> None:
        for graph_pass in (*self.theirs, self.ours):
            graph_pass(graph)

    def uuid(self) -> Any:
        """Inductor's disk caches key on this. None turns them off, as a plain function does."""
        compilation.attach_the_note()
        broke = self.minds_breaks and compilation.ends_in_graph_break()
        others = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self.theirs]
        return None if None in others else (source_hash(), self.identity, broke, *others)

    def __eq__(self, other: object) -> bool:  # Dynamo recompiles where options differ
        return (
            isinstance(other, InductorPass)
            and self.identity == other.identity
            and self.theirs == other.theirs
        )

    def __hash__(self) -> int:
        return hash(self.identity)


@functools.cache
def source_hash() -> str:
    digest = hashlib.sha256()
    for path in sorted(pathlib.Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def options_with_mode(mode: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    of_the_mode = torch._inductor.list_mode_options(mode) if mode else {}
    return {**of_the_mode, **(options or {})}


def compile_with_inductor(
    module: GraphModule, inputs: Sequence[Any], options: dict[str, Any]
) -> Callable[..., Any]:
    """What `backend="inductor"` does, its checks of the options included."""
    inductor = torch._TorchCompileInductorWrapper(None, options, None)
    if not data_sizes.IS_NEEDED:
        return inductor(module, inputs)
    from torch._inductor.compile_fx import compile_fx

    with torch._inductor.config.patch(inductor.config):
        table = data_sizes.with_empty_softmax(decompositions())
    compiled: Any = compile_fx(module, inputs, config_patches=inductor.config, decompositions=table)
    return compiled


def reset_inductor() -> None:
    if torch.cuda.is_initialized():
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    """For a bare checkout. An installed package is found through its entry point."""
    from torch._dynamo.backends import registry

    registry._lazy_import()
    if name not in registry._BACKENDS:
        torch._dynamo.register_backend(backend, name)


def sort_topologically(graph: Graph) -> None:
    from torch._inductor.pattern_matcher import stable_topological_sort

    stable_topological_sort(graph)


def decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._inductor.decomposition import select_decomp_table

    return dict(select_decomp_table())


def force_strides() -> Any:
    """An op that makes Inductor store a tensor. Exported programs must not hold it."""
    from torch._inductor import inductor_prims

    return inductor_prims.force_stride_order


@contextlib.contextmanager
def always_running_the_pass() -> Iterator[None]:
    """A hit in the AOTAutograd cache would skip the pass."""
    with torch._functorch.config.patch(
        enable_autograd_cache=False, enable_remote_autograd_cache=False
    ):
        yield


def is_for_dynamo(error: Exception) -> bool:
    """Whether a backend's exception is a signal to Dynamo, such as to trace again."""
    exceptions = torch._dynamo.exc
    is_dynamos = isinstance(error, exceptions.TorchDynamoException)
    return is_dynamos and not isinstance(error, exceptions.ShortenTraceback)


def keep_addresses(*tensors: torch.Tensor) -> None:
    """Lets CUDA graphs update these tensors in place."""
    if not torch.compiler.is_compiling():
        for tensor in tensors:
            torch._dynamo.mark_static_address(tensor)


def count_of_writes(tensor: torch.Tensor) -> int:
    return tensor._version


def as_the_graph_named_it(out_dtype: torch.dtype | None) -> torch.dtype | None:
    """AOTInductor 2.11 hands a Python op the next type. Our graphs name only float32."""
    return torch.float32 if out_dtype is torch.float64 else out_dtype


def allocator(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Allocator:
    """`torch.empty` at a quarter of its cost. A GPU must be the current one when it is called."""
    guards: Any = torch._C._dynamo.guards
    empty = guards._empty_strided_cuda if device.type == "cuda" else guards._empty_strided_cpu
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return functools.partial(empty, tuple(shape), strides, dtype)

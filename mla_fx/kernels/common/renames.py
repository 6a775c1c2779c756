"""Gluon's names that differ between Triton releases. The kernels use today's."""

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

# Since 3.7.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
# Since 3.8.
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
bulk_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared

"""Takes each op's calls to an executor. Importing this registers the executors and the ops."""

from mla_fx.lowering import aiter, dispatch, torch, triton

__all__ = ["aiter", "dispatch", "torch", "triton"]

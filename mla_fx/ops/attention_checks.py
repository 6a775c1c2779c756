"""Rejects a bad call of `mla_attention`, naming the argument at fault."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mla_fx.formats import BLOCK, FLOAT_TYPES, FP8_BLOCKS, FP8_TYPES, SCALE_TYPES
from mla_fx.ops.library import define, implement

MXFP4_TYPES = (torch.uint8, torch.float4_e2m1fn_x2)
INDEX_TYPES = (torch.int32, torch.int64)


def bad_value(message: str) -> ValueError:
    return ValueError(f"mla_attention: {message}")


def check_tensor(
    name: str, given: Tensor, shape: tuple[int | str, ...], dtypes: tuple, device: torch.device
) -> None:
    """A size that is a word may be anything."""
    if not isinstance(given, Tensor):
        raise TypeError(f"mla_attention: {name} is a {type(given).__name__}, not a tensor")
    if given.dtype not in dtypes:
        choices = " or ".join(dict.fromkeys([str(dtype) for dtype in dtypes]))
        raise TypeError(f"mla_attention: {name} is {given.dtype}, not {choices}")
    sizes = given.shape
    fits = len(sizes) == len(shape)
    for dim, want in enumerate(shape):
        fits = fits and (type(want) is str or want == sizes[dim])
    if not fits:
        wanted = ", ".join([str(size) for size in shape])
        raise bad_value(f"{name} has the shape {list(given.shape)}, not [{wanted}]")
    if given.device != device:
        raise bad_value(f"{name} is on {given.device}, and q_latent on {device}")
    if given.requires_grad and torch.is_grad_enabled():
        raise bad_value(f"{name} needs a gradient, and this op has none; use torch.no_grad()")


def check_tensors(tensors: tuple) -> None:
    """`mla_attention`'s, in its order, but for the scales."""
    q_latent, *_, picks = tensors
    _check_operands(*tensors[:4])
    _check_indices(q_latent.device, *tensors[4:8])
    if picks is not None:
        check_tensor("indices", picks, (q_latent.shape[0], "picks"), INDEX_TYPES, q_latent.device)


def _check_operands(q_latent: Tensor, q_rope: Tensor, latent: Tensor, rope: Tensor) -> None:
    device: Any = getattr(q_latent, "device", None)
    check_tensor("q_latent", q_latent, ("tokens", "heads", "C"), FLOAT_TYPES + FP8_TYPES, device)
    tokens, heads, width = q_latent.shape
    check_tensor("q_rope", q_rope, (tokens, heads, "R"), (q_latent.dtype,), device)
    if width == 0:
        raise bad_value("q_latent has a width of 0")
    unquantized = (q_latent.dtype,) if q_latent.element_size() == 2 else FLOAT_TYPES
    mxfp4 = getattr(latent, "dtype", None) in MXFP4_TYPES
    if mxfp4 and (width % BLOCK or q_rope.shape[2] % BLOCK):
        raise bad_value(
            f"q_latent and q_rope are {width} and {q_rope.shape[2]} wide, and an MXFP4 cache "
            f"needs multiples of {BLOCK}"
        )
    stored = 2 if mxfp4 else 1
    types = unquantized + FP8_TYPES + MXFP4_TYPES
    check_tensor("latent_cache", latent, ("pages", "page_size", width // stored), types, device)
    pages, page_size, _ = latent.shape
    shape = pages, page_size, q_rope.shape[2] // stored
    beside = unquantized if latent.dtype in FP8_TYPES else ()
    check_tensor("rope_cache", rope, shape, (latent.dtype, *beside), device)
    if page_size == 0:
        raise bad_value("latent_cache has a page size of 0")


def _check_indices(
    device: torch.device,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor | None,
    kv_lens: Tensor | None,
) -> None:
    check_tensor("qo_indptr", qo_indptr, ("requests + 1",), INDEX_TYPES, device)
    if qo_indptr.shape[0] == 0:
        raise bad_value("qo_indptr is empty; it has one entry more than there are requests")
    check_tensor("kv_indptr", kv_indptr, (qo_indptr.shape[0],), INDEX_TYPES, device)
    if kv_indices is not None:
        check_tensor("kv_indices", kv_indices, ("entries",), INDEX_TYPES, device)
    if kv_lens is not None:
        check_tensor("kv_lens", kv_lens, (qo_indptr.shape[0] - 1,), INDEX_TYPES, device)


def cache_scales(kv_scale: object, latent: Tensor, rope: Tensor) -> tuple:
    """The latent and the rope part's scale, as the op takes them."""
    if kv_scale is None and latent.dtype not in MXFP4_TYPES:
        return None, None
    if isinstance(kv_scale, (tuple, list)):
        if len(kv_scale) != 2:
            raise bad_value(f"kv_scale has {len(kv_scale)} items, not 2: latent and rope")
        first = _scale("kv_scale[0]", kv_scale[0], latent, latent.shape[2])
        second = _scale("kv_scale[1]", kv_scale[1], rope, rope.shape[2])
        if first is not None and second is not None and first.dim() != second.dim():
            raise bad_value("kv_scale has blocks for one part; give the other blocks too, or None")
        return first, second
    # An unquantized rope part beside a quantized latent has no scale.
    rope_width = rope.shape[2] if rope.dtype == latent.dtype else 0
    scale = _scale("kv_scale", kv_scale, latent, latent.shape[2] + rope_width)
    if rope.dtype != latent.dtype:
        return scale, None
    if scale is None or scale.dim() != 3:
        return scale, scale
    blocks, rest = divmod(scale.shape[2] * latent.shape[2], latent.shape[2] + rope_width)
    if rest:
        raise bad_value("a block of kv_scale lies across latent and rope; give a pair of scales")
    return scale[..., :blocks], scale[..., blocks:]


def _scale(name: str, scale: object, pool: Tensor, stored_width: int) -> Tensor | None:
    pages, page_size, _ = pool.shape
    if pool.dtype in MXFP4_TYPES:
        if not isinstance(scale, Tensor):
            raise TypeError(f"mla_attention: an MXFP4 cache needs its E8M0 bytes as {name}")
        shape = pages, page_size, 2 * stored_width // BLOCK
        check_tensor(name, scale, shape, SCALE_TYPES, pool.device)
        return scale
    if pool.dtype in FP8_TYPES and isinstance(scale, Tensor) and _has_blocks(scale):
        check_tensor(
            name, scale, (pages, page_size, "blocks"), FLOAT_TYPES + SCALE_TYPES, pool.device
        )
        if stored_width not in [scale.shape[2] * block for block in FP8_BLOCKS]:
            raise bad_value(
                f"{name} has {scale.shape[2]} blocks for {stored_width} columns, and a block has "
                "32, 64 or 128"
            )
        return scale
    if scale is None:
        return None
    if isinstance(scale, (int, float)):
        return torch.full((1, 1), scale, dtype=torch.float32, device=pool.device)
    if not isinstance(scale, Tensor):
        raise TypeError(f"mla_attention: {name} is a {type(scale).__name__}, not a tensor")
    scale = scale.view(1, 1) if scale.numel() == 1 else scale
    sizes = (1, 1) if scale.numel() == 1 else (pages, page_size)
    check_tensor(name, scale, sizes, (*FLOAT_TYPES, torch.float64), pool.device)
    return scale


def _has_blocks(scale: Tensor) -> bool:
    """A tensor of one element is the whole cache's, whatever its shape."""
    return scale.dim() == 3 and (scale.numel() != 1 or scale.dtype in SCALE_TYPES)


def _first(wrong: Tensor) -> int | None:
    return int(wrong.nonzero()[0]) if wrong.any() else None


def _check_indptr(name: str, indptr: Tensor, total: int, what: str) -> None:
    if (i := _first((indptr < 0) | (indptr > total))) is not None:
        raise bad_value(f"{name}[{i}] is {int(indptr[i])}, and there are {total} {what}")
    if (i := _first(indptr.diff() < 0)) is not None:
        before, after = indptr[i : i + 2].tolist()
        raise bad_value(f"{name} falls from {before} to {after} at index {i + 1}")


class _Indices(NamedTuple):
    qo_indptr: Tensor
    kv_indptr: Tensor
    kv_indices: Tensor | None
    kv_lens: Tensor | None
    tokens: int
    pages: int
    page_size: int


def _check_values(*args: Any) -> Tensor:
    qo_indptr, kv_indptr, kv_indices, kv_lens, tokens, pages, page_size = _Indices(*args)
    if qo_indptr.is_cuda and torch.cuda.is_current_stream_capturing():
        raise bad_value("check_values waits for the GPU, which a CUDA graph cannot record")
    _check_indptr("qo_indptr", qo_indptr.cpu(), tokens, "tokens")
    indptr = kv_indptr.cpu().long()
    if kv_indices is None:
        _check_indptr("kv_indptr", indptr, pages, "pages")
    else:
        _check_indptr("kv_indptr", indptr, len(kv_indices), "entries in kv_indices")
    held = indptr.diff() * page_size
    lengths = held if kv_lens is None else kv_lens.cpu()
    if (i := _first((lengths < 0) | (lengths > held))) is not None:
        raise bad_value(f"kv_lens[{i}] is {int(lengths[i])}, and its pages hold {int(held[i])}")
    if kv_indices is not None:
        entry = torch.arange(int(indptr[0]), int(indptr[-1]), device="cpu")
        request = torch.repeat_interleave(indptr.diff())
        used = (entry - indptr[request]) * page_size < lengths[request]  # the rest is padding
        page = kv_indices.cpu()[entry]
        if (i := _first(used & ((page < 0) | (page >= pages)))) is not None:
            raise bad_value(
                f"kv_indices[{int(entry[i])}] is {int(page[i])}, and there are {pages} pages"
            )
    return qo_indptr.clone()


def _copy_of_qo_indptr(call: _Indices) -> Tensor:
    return call.qo_indptr.clone()


# An op, so that a compiled graph checks at each call. It returns a copy of qo_indptr for the
# attention to use, which keeps it in the graph and ahead of the attention.
checked_indptr = define("checked_indptr", _Indices, _copy_of_qo_indptr)
implement(checked_indptr, _check_values)

"""Is this value FP8, with a scale for each block of columns?"""

import functools

import sympy
import torch

from mla_fx.algebra.constants import real_tensors
from mla_fx.algebra.facts import is_tensor
from mla_fx.algebra.formulas import Formula, Tracer, Unknown
from mla_fx.algebra.movement import follow_casts, lookup, operand
from mla_fx.algebra.products import scalings
from mla_fx.algebra.reads import Group, Read, Space, extent_of, position_in
from mla_fx.formats import FLOAT_TYPES, FP8_BLOCKS, FP8_TYPES, SCALE_TYPES, Format, decode_scales
from mla_fx.patterns.mxfp4 import Dequantized


def scaled_blocks(space: Space, read: Read, columns: Group) -> tuple[Dequantized, Format] | None:
    """The stored tensors behind `read`. Following it splits `columns` where the blocks end."""
    product = follow_casts(space, read)
    for way in scalings(product):
        codes = follow_casts(space, way.scaled)
        if codes.dtype not in FP8_TYPES or way.exponent != 1 or not is_tensor(way.argument):
            continue
        factors = follow_casts(space, operand(product, way.argument))
        for size in FP8_BLOCKS if lookup(factors) else ():  # for `scales[..., arange(C) // 32]`
            if extent_of(columns) % size == 0:
                space.unflatten(
                    position_in(columns), (extent_of(columns) / size, sympy.Integer(size))
                )
        factors = Tracer(space).origin(factors)
        scales = _e8m0_bytes(space, factors) or follow_casts(space, factors)
        blocks = tuple(axis for axis in columns if axis in scales.axes)
        size = extent_of(columns[len(blocks) :])
        is_known = scales.dtype in FLOAT_TYPES + SCALE_TYPES and size in FP8_BLOCKS
        if is_known and blocks and blocks == columns[: len(blocks)]:
            kind = "e8m0" if scales.dtype in SCALE_TYPES else "float"
            format = Format.of(codes.dtype, kind, int(size))
            return Dequantized(codes, scales, columns, blocks, None), format
    return None


def _e8m0_bytes(space: Space, factors: Read) -> Read | None:
    """Furthest upstream first, so that nothing is left to compute at each call."""
    tracer = Tracer(space)
    for value in reversed(list(tracer.upstream(factors))):
        if isinstance(value, Read) and value.dtype in SCALE_TYPES:
            try:
                formula = tracer.formula(factors, [value])
            except Unknown:
                continue  # the factors depend on more than these bytes
            if _is_e8m0(formula, value.dtype):
                return value
    return None


@functools.lru_cache(maxsize=256)
def _is_e8m0(formula: Formula, dtype: torch.dtype) -> bool:
    """Byte 0 may give zero and byte 255 infinity, as for MXFP4."""
    with real_tensors():
        every = torch.arange(256, dtype=torch.uint8)
        try:
            got, want = formula(every.view(dtype)).float().expand(256), decode_scales(every)
        except (IndexError, RuntimeError):
            return False  # it fails for some bytes, so the graph's own factors are used
        ends = bool(0 <= got[0] <= want[0]) and not got[255].isfinite()
        return ends and torch.equal(got[1:255], want[1:255])

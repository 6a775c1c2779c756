"""Is this value dequantized MXFP4? Decided by structure first, and then by evaluation.

Structure: with k = 32 * block + 2 * byte + nibble, an element may depend only on the code byte at
(block, byte) and the scale byte at (block). Evaluation: that dependence is run on all 256 x 256
pairs of bytes and compared with the format. So the spelling does not matter.
"""

import functools
import itertools
from typing import NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from mla_fx.algebra.constants import real_tensors
from mla_fx.algebra.facts import is_tensor, operation, value_of
from mla_fx.algebra.formulas import Formula, Table, Tracer, Unknown, Use, Value, cast, look_up
from mla_fx.algebra.movement import RULES, lookup
from mla_fx.algebra.products import MATMULS
from mla_fx.algebra.reads import Group, Read, Refusal, Space, axes_of, extent_of, quotient
from mla_fx.formats import BLOCK, CODE_TYPES, E2M1, NAN_SCALE, SCALE_TYPES, dequantize_mxfp4
from mla_fx.report import source_line

aten, prims = torch.ops.aten, torch.ops.prims

_LAYOUT = (
    "MXFP4 keeps values 2i and 2i + 1 in the low and high nibble of byte i, and one E8M0 byte for "
    "each 32 values along the summed dimension"
)


class Dequantized(NamedTuple):
    """The reads use the caller's other axes. Along K, they use `code_axes` and `scale_axes`."""

    codes: Read  # of a type in CODE_TYPES
    scales: Read  # of a type in SCALE_TYPES
    code_axes: Group  # K / 2 in all
    scale_axes: Group  # K / 32 in all
    code_table: Node | None  # the codes' values, where the graph reads them at run time


class Digits(NamedTuple):
    block: Group
    byte: Group
    nibble: Group


def dequantization(
    space: Space, read: Read, k: sympy.Expr, tracer: Tracer | None = None
) -> Dequantized:
    """The packed tensors behind `read`, in which the index `k` runs from 0 along the blocks.

    Call it within `space.solve`, since it splits the axes of `k`. It raises `Refusal`.
    """
    _settle_sizes(space, read.node, extent_of(axes_of(k)))
    return unpacked_from(tracer or Tracer(space, ((16,),)), read, split_into_blocks(space, k))


def unpacked_from(tracer: Tracer, read: Read, digits: Digits) -> Dequantized:
    space, (block, byte, nibble) = tracer.space, digits
    halves = [read.at({nibble[0]: sympy.Integer(half)}) for half in (0, 1)]
    values = list(tracer.upstream(*halves))
    shared = set(tracer.upstream(halves[0])) & set(tracer.upstream(halves[1]))
    tables = [value for value in values if isinstance(value, Table) and not tracer.step(value)]

    def stored(types: tuple[torch.dtype, ...], axes: Group) -> list[Read]:
        """Furthest upstream first, so that nothing is left to compute at each call."""
        reads = (value for value in reversed(values) if isinstance(value, Read) and value in shared)
        return [r for r in reads if r.dtype in types and {*r.axes} & {*block, *byte} == {*axes}]

    reasons: list[str] = []
    for codes, scales in itertools.product(
        stored(CODE_TYPES, block + byte), stored(SCALE_TYPES, block)
    ):
        try:
            low, high = (tracer.formula(half, [codes, scales, *tables[:1]]) for half in halves)
        except Unknown:
            continue
        used = any(Use(2) in step.args for step in low.steps + high.steps) and bool(tables)
        table = tables[0].node if used else None
        kind = None if table is None else (space.shape(table), value_of(table).dtype)
        reason = _difference(low, high, codes.dtype, scales.dtype, kind)
        if reason is None:
            return Dequantized(codes, scales, block + byte, block, table)
        reasons.append(reason)
    unknown = [value for value in values if tracer.step(value) is None]
    raise Refusal(reasons[0] if reasons else _why_not_two_bytes(space, unknown, block, byte))


def split_into_blocks(space: Space, k: sympy.Expr) -> Digits:
    size = extent_of(axes_of(k))
    if (blocks := quotient(size, sympy.Integer(BLOCK))) is None or blocks == 0:
        raise Refusal(f"the summed dimension has {size} values; pad it to a multiple of 32")
    digits = space.unflatten(k, (blocks, sympy.Integer(BLOCK // 2), sympy.Integer(2)))
    if digits is None:
        raise Refusal(f"a reshape cuts across the blocks; {_LAYOUT}")
    return Digits(*map(axes_of, digits))


def _settle_sizes(space: Space, node: Node, size: sympy.Expr) -> None:
    """Dynamo gives K, K / 2 and K / 32 unrelated symbols. Relate them, or else fix them."""
    if space.facts.shape_env is None:
        return
    lengths = [size, *(space.shape(source)[-1] for source in _byte_sources(node))]
    symbols = sorted(set().union(*(length.free_symbols for length in lengths)), key=str)
    hint = space.facts.hint
    base = next((symbol for symbol in symbols if hint(symbol) * BLOCK == hint(size)), None)
    if base is not None and size.free_symbols and not space.facts.is_data_dependent(sum(symbols)):
        known = {BLOCK // 2: sympy.Integer(BLOCK // 2)}
        known |= {hint(base) * times: base * times for times in (1, BLOCK // 2, BLOCK)}
        related = {symbol: known.get(hint(symbol)) for symbol in symbols if symbol != base}
        if None not in related.values() and size.xreplace(related) == base * BLOCK:
            if not related:
                return
            if space.may_relate(related):
                space.relate(related)
    for length in lengths:
        space.width(length)


def _byte_sources(node: Node) -> list[Node]:
    """The tensors of bytes that a value is unpacked from."""
    nodes, found = [node], []
    for node in nodes:
        inputs = [n for n in node.all_input_nodes if is_tensor(n) and n not in nodes]
        if not _holds_bytes(node) or any(map(_holds_bytes, node.all_input_nodes)):
            nodes += [] if operation(node) in MATMULS or len(nodes) > 400 else inputs
        elif value_of(node).ndim:
            found.append(node)
    return found


def _holds_bytes(node: Node) -> bool:
    return is_tensor(node) and value_of(node).dtype in (*CODE_TYPES, *SCALE_TYPES)


def _why_not_two_bytes(space: Space, unknown: list[Value], block: Group, byte: Group) -> str:
    for value in unknown:
        node, dtype = value.node, value_of(value.node).dtype
        if isinstance(value, Table) or _holds_bytes(node):
            continue
        if (found := lookup(value)) is not None and value_of(found.source).numel() <= 1 << 16:
            return (
                f"a lookup table of shape {list(space.shape(found.source))} is read at run time; "
                "keep only the 16 code values in a buffer, and build other tables with "
                "torch.tensor inside the function"
            )
        if operation(node) in RULES:
            return (
                f"{operation(node).__name__} ({source_line(node)}) gives another order; {_LAYOUT}"
            )
        if node.op != "placeholder":
            name = getattr(operation(node), "__name__", node.name)
            return (
                f"the dequantization goes through {name} ({source_line(node)}); between the bytes "
                "and the product, use only pointwise ops, reshapes and table lookups"
            )
        if {*value.axes} & {*byte} and not dtype.is_floating_point:
            return f"the codes are stored as {dtype}; pack two to a byte, and store them as uint8"
        return (
            f"the values also depend on a {dtype} tensor of shape {list(space.shape(node))}; an "
            "MXFP4 value depends only on its code and a uint8 or float8_e8m0fnu scale, so apply "
            "any other factor to the product"
        )
    return f"the values do not follow from one code byte and one scale byte; {_LAYOUT}"


@functools.lru_cache(maxsize=256)
def _difference(
    low: Formula,
    high: Formula,
    code_type: torch.dtype,
    scale_type: torch.dtype,
    table_kind: tuple[tuple[sympy.Expr, ...], torch.dtype] | None,
) -> str | None:
    """How the formulas for the two nibbles differ from MXFP4, or None if they do not."""
    with real_tensors():
        every = torch.arange(256, dtype=torch.uint8)

        def run(table: Tensor | None) -> tuple[Tensor, Tensor]:
            """The graph's values and the format's, by scale byte, code byte and nibble."""
            inputs = [every[None, :].view(code_type), every[:, None].view(scale_type), table]
            halves = [formula(*inputs[: formula.inputs]) for formula in (low, high)]  # type: ignore[arg-type]
            got = torch.stack([half.expand(256, 256) for half in halves], -1)
            codes, scales = every.expand(256, 256), every[:, None].expand(256, 16)
            return got, dequantize_mxfp4(codes, scales, got.dtype, table).view(256, 256, 2)

        try:
            if table_kind is None:
                return _first_difference(*run(None))
            shape, dtype = tuple(map(int, table_kind[0])), table_kind[1]
            if not (
                dtype.is_floating_point and dtype.itemsize > 1 and all(map(_is_linear, (low, high)))
            ):
                return (
                    "the table is read at run time, and its entries are not simply the values that "
                    "get scaled; build the table with torch.tensor inside the function"
                )
            # A linear formula is some entry times some factor. Ones show the factor, and entries
            # that all differ show which one it is and how it is rounded.
            usual = _usual_table(shape).to(dtype)
            distinct = torch.arange(1, usual.numel() + 1).sqrt().view(shape).to(dtype)
            got, want = run(distinct)
            return (
                _first_difference(*run(usual))
                or _first_difference(*run(torch.ones_like(usual)))
                or _first_difference(torch.cat([want[:120], got[120:135], want[135:]]), want)
            )
        except (IndexError, RuntimeError) as error:
            return f"the dequantization fails for some bytes ({error}); MXFP4 allows all of them"


def _usual_table(shape: tuple[int, ...]) -> Tensor:
    values, every = torch.tensor(E2M1), torch.arange(256)
    if len(shape) == 1:
        return values[: shape[0]]
    return torch.stack([values[every & 15], values[every >> 4]], -1)


def _is_linear(formula: Formula) -> bool:
    """Whether the result is one entry of the table (input 2) times what the bytes decide."""
    scaled = {2}
    for number, step in enumerate(formula.steps, formula.inputs):
        uses = [isinstance(arg, Use) and arg.value in scaled for arg in step.args]
        if not any(uses):
            continue
        kind = getattr(step.function, "overloadpacket", step.function)
        if kind is aten.where:
            linear = uses == [False, True, True]
        elif kind in (cast, look_up, aten.neg, aten.ldexp, aten.div):
            linear = not any(uses[1:]) and not step.kwargs
        else:
            linear = kind is aten.mul and sum(uses) == 1
        if not (linear and step.dtype.is_floating_point):
            return False
        scaled.add(number)
    return True


def _first_difference(got: Tensor, want: Tensor) -> str | None:
    """Spellings differ where the type cannot hold the scale itself, so less is asked there."""
    limits, got, want = torch.finfo(got.dtype), got.double(), want.double()
    byte = torch.arange(256).view(256, 1, 1)
    scale = (byte - 127.0).double().exp2()
    tiny = (byte == 0) | (scale < limits.smallest_normal * limits.eps)
    huge = (byte == NAN_SCALE) | (scale > limits.max)
    # At byte 255 the format says NaN. A graph must at least overflow where 2 ** 128 would.
    overflows = (want[127] * scale).abs() > limits.max
    same = got == want
    same |= tiny & (got.abs() <= 2 * (want[127] * scale).abs()) & (got * want >= 0)
    same |= huge & (~got.isfinite() | (~overflows & (got == want[127] * scale)))
    if same.all():
        return None
    # The scale nearest to 1 makes the clearest example.
    byte, code, nibble = min((~same).nonzero().tolist(), key=lambda place: abs(place[0] - 127))
    hint = "; the low nibble comes first" if torch.equal(got[127], want[127].flip(-1)) else ""
    return (
        f"the {('low', 'high')[nibble]} nibble of code byte {code:#04x} with scale byte {byte} "
        f"gives {got[byte, code, nibble]:g}, but is {want[byte, code, nibble]:g} in MXFP4{hint}; "
        "if the weights are MXFP4, compute E2M1 value * 2 ** (scale - 127) in float32 or bf16"
    )

"""Push an index back through the ops that only move data. One small function an op.

A rule returns the read of the op's input that yields the same elements, or None where that read
would not be affine. Stopping is always safe: the op then stays in the graph.
"""

import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import Facts, arguments, is_tensor, operation, reach, value_of
from mla_fx.algebra.reads import ZERO, Axis, Read, Space, Viewed, affine, flatten, last_of

aten, prims = torch.ops.aten, torch.ops.prims

Keep = Collection[Axis]
Rule = Callable[[Space, Read, Keep], Read | None]
RULES: dict[Any, Rule] = {}
RESHAPES = (aten.view, aten._unsafe_view, aten.reshape, aten.squeeze, aten.unsqueeze)

TO_THE_END = 1 << 62
_ARITHMETIC_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def follow(space: Space, read: Read, keep: Keep = ()) -> Read:
    """Read the same elements as far upstream as movement goes.

    The axes in `keep` are not split, and a concatenation or a scatter is entered only where the
    read lies in one of its pieces.
    """
    while not isinstance(read, Viewed):
        read = Read(space.facts.first_equal(read.node), read.index)
        rule = RULES.get(operation(read.node))
        source = rule(space, read, keep) if rule else None
        if source is None:
            break
        read = source
    return read


def cast_source(read: Read) -> Read | None:
    """The input of a cast between floating types that does not quantize to 8 bits."""
    if operation(read.node) not in (prims.convert_element_type, aten._to_copy, aten.copy):
        return None
    source: Any = read.node.args[operation(read.node) is aten.copy]
    before, after = value_of(source), value_of(read.node)
    if not before.is_floating_point() or after.dtype not in _ARITHMETIC_TYPES:
        return None
    return operand(read, source) if before.device == after.device else None


def follow_casts(space: Space, read: Read, keep: Keep = ()) -> Read:
    """Like `follow`, and through floating casts too."""
    read = follow(space, read, keep)
    while (source := cast_source(read)) is not None:
        read = follow(space, source, keep)
    return read


def operand(read: Read, source: Node) -> Read:
    """The read of `source` that broadcasting pairs with `read`."""
    sizes = value_of(source).shape
    index = read.index[len(read.index) - len(sizes) :]
    return Read(source, tuple(ZERO if _is_one(n) else i for i, n in zip(index, sizes, strict=True)))


def _is_one(size: int | torch.SymInt) -> bool:
    return (size.node.expr if isinstance(size, torch.SymInt) else size) == 1


def _rule(*operations: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operations, rule))
        return rule

    return register


def source_of(node: Node) -> Node:
    source = node.args[0]
    assert isinstance(source, Node)
    return source


def _with(read: Read, source: Node, dim: int, index: sympy.Expr) -> Read:
    changed = list(read.index)
    changed[dim] = sympy.expand(index)
    return Read(source, tuple(changed))


@_rule(aten.clone, aten.alias, aten.detach, aten.lift_fresh_copy, aten.contiguous, aten.expand)
def _same_elements(space: Space, read: Read, keep: Keep) -> Read:
    return operand(read, source_of(read.node))


@_rule(aten.copy, aten._to_copy, prims.convert_element_type)
def _copy(space: Space, read: Read, keep: Keep) -> Read | None:
    source: Any = read.node.args[operation(read.node) is aten.copy]
    if not is_tensor(source):
        return None
    before, after = value_of(source), value_of(read.node)
    unchanged = (before.dtype, before.device) == (after.dtype, after.device)
    return operand(read, source) if unchanged else None


@_rule(aten.permute)
def _permute(space: Space, read: Read, keep: Keep) -> Read:
    dims = [dim % len(read.index) for dim in arguments(read.node)["dims"]]
    return Read(source_of(read.node), tuple(read.index[dims.index(d)] for d in range(len(dims))))


@_rule(*RESHAPES)
def _reshape(space: Space, read: Read, keep: Keep) -> Read | None:
    source = source_of(read.node)
    if value_of(source).dtype != read.dtype:
        return None
    old, sizes = space.shape(source), space.shape(read.node)
    if 0 in old:
        return None
    new = [(index, size) for index, size in zip(read.index, sizes, strict=True) if size != 1]
    wanted = [size for size in old if size != 1]
    # Dimensions that the reshape leaves alone need no algebra.
    head, tail = [], []
    while new and wanted and new[0][1] == wanted[0]:
        head.append(new.pop(0)[0])
        wanted.pop(0)
    while new and wanted and new[-1][1] == wanted[-1]:
        tail.append(new.pop()[0])
        wanted.pop()
    flat = flatten(tuple(index for index, _ in new), tuple(size for _, size in new))
    if (middle := space.unflatten(flat, wanted, keep)) is None:
        return None
    indices = iter((*head, *middle, *reversed(tail)))
    return Read(source, tuple(ZERO if size == 1 else next(indices) for size in old))


@_rule(aten.repeat)
def _repeat(space: Space, read: Read, keep: Keep) -> Read | None:
    source = source_of(read.node)
    sizes, repeats = space.shape(source), arguments(read.node)["repeats"]
    extra = len(repeats) - len(sizes)
    indices = []
    for index, times, size in zip(read.index[extra:], repeats[extra:], sizes, strict=True):
        if (digits := space.unflatten(index, (space.number(times), size), keep)) is None:
            return None
        indices.append(digits[1])
    return Read(source, tuple(indices))


def _position(space: Space, bound: Any, size: sympy.Expr, default: sympy.Expr) -> sympy.Expr | None:
    """A slice's bound as Python resolves it."""
    if bound is None:
        return default
    if isinstance(bound, int) and bound >= TO_THE_END:
        return size
    bound = space.number(bound)
    if bound == 0 or (space.holds(bound >= 0) and space.holds(bound <= size)):
        return bound
    if space.holds(bound < 0) and space.holds(bound + size >= 0):
        return bound + size
    if space.holds(bound >= size):
        return size
    return ZERO if space.holds(bound + size <= 0) else None


@_rule(aten.slice)
def _slice(space: Space, read: Read, keep: Keep) -> Read | None:
    given, source = arguments(read.node), source_of(read.node)
    dim = given["dim"]
    size, kept = space.shape(source)[dim], space.shape(read.node)[dim]
    if kept == size:
        return Read(source, read.index)
    if any(is_read_from_data(space, given[bound]) for bound in ("start", "end")):
        return None
    if (start := _position(space, given["start"], size, ZERO)) is None:
        return None
    return _with(read, source, dim, start + space.number(given["step"]) * read.index[dim])


def is_read_from_data(space: Space, bound: Any) -> bool:
    """Whether a number comes from a tensor's values, as through `.item()`."""
    return isinstance(bound, Node) and space.facts.is_data_dependent(space.number(bound))


@_rule(aten.select)
def _select(space: Space, read: Read, keep: Keep) -> Read | None:
    given, source = arguments(read.node), source_of(read.node)
    sizes = space.shape(source)
    dim, chosen = given["dim"] % len(sizes), space.number(given["index"])
    if is_read_from_data(space, given["index"]):
        return None
    if not space.holds(chosen >= 0):
        if not space.holds(chosen < 0):
            return None
        chosen += sizes[dim]
    return Read(source, (*read.index[:dim], chosen, *read.index[dim:]))


@_rule(operator.getitem)
def _split(space: Space, read: Read, keep: Keep) -> Read | None:
    split, which = source_of(read.node), read.node.args[1]
    if operation(split) is aten.unbind:
        dim = arguments(split)["dim"] % (len(read.index) + 1)
        return Read(source_of(split), (*read.index[:dim], sympy.Integer(which), *read.index[dim:]))
    if operation(split) not in (aten.split, aten.split_with_sizes):
        return None
    dim = arguments(split)["dim"]
    start = sum(space.number(part.shape[dim]) for part in value_of(split)[:which])  # type: ignore[misc]
    if any(map(space.facts.is_data_dependent, (sympy.sympify(start), space.shape(read.node)[dim]))):
        return None
    return _with(read, source_of(split), dim, start + read.index[dim])


class Piece(NamedTuple):
    """Positions `start <= i < stop` along `dim` come from `source[i - shift]`."""

    dim: int
    start: sympy.Expr
    stop: sympy.Expr
    source: Node
    shift: sympy.Expr


def pieces(space: Space, node: Node) -> list[Piece]:
    """What a concatenation, a padding or a scatter of a slice is made of."""
    kind = operation(node)
    if kind not in (aten.cat, aten.slice_scatter, aten.constant_pad_nd):
        return []
    given, sizes = arguments(node), space.shape(node)
    if kind is aten.cat:
        dim, found, start = given["dim"] % len(sizes), [], ZERO
        for part in given["tensors"]:
            if value_of(part).ndim == len(sizes):  # cat also takes an empty vector
                stop = start + space.shape(part)[dim]
                found.append(Piece(dim, start, stop, part, start))
                start = stop
        return found
    if kind is aten.constant_pad_nd:
        if not given["pad"]:
            return []
        left, _, *others = (space.number(amount) for amount in given["pad"])
        kept = space.shape(given["self"])[-1]
        return [] if any(others) else [Piece(-1, left, left + kept, given["self"], left)]
    dim = given["dim"]
    start = _position(space, given["start"], sizes[dim], ZERO)
    if start is None or given["step"] != 1:
        return []
    stop = start + space.shape(given["src"])[dim]
    return [
        Piece(dim, ZERO, start, given["self"], ZERO),
        Piece(dim, start, stop, given["src"], start),
        Piece(dim, stop, sizes[dim], given["self"], ZERO),
    ]


def _stored(facts: Facts) -> set[Node]:
    """The nodes that update an input. Reading around one would cost the update in place."""
    updates = facts.graph.find_nodes(op="call_function", target=aten.copy_.default)
    writes = aten.slice_scatter, aten.select_scatter, aten.copy
    return set(reach(updates, lambda node: node.all_input_nodes, lambda n: operation(n) in writes))


@_rule(aten.cat, aten.slice_scatter, aten.constant_pad_nd)
def _one_piece(space: Space, read: Read, keep: Keep) -> Read | None:
    if read.node in space.facts.remembered(_stored):
        return None
    if (source := _strided_write(space, read)) is not None:
        return source
    for piece in pieces(space, read.node):
        index = read.index[piece.dim]
        inside = affine(index).offset >= piece.start, sympy.expand(piece.stop - last_of(index)) >= 1
        if sympy.false in map(space.facts.hint, inside) or not all(map(space.holds, inside)):
            continue
        if value_of(piece.source).dtype == read.dtype:
            return _with(read, piece.source, piece.dim, index - piece.shift)
    return None


def _strided_write(space: Space, read: Read) -> Read | None:
    """Through `x[start::step] = src`, for a read that meets all of its positions or none."""
    if operation(read.node) is not aten.slice_scatter:
        return None
    given = arguments(read.node)
    dim, start, step = given["dim"], given["start"] or 0, given["step"]
    if not (isinstance(start, int) and isinstance(step, int) and 0 <= start < step and step > 1):
        return None
    if value_of(given["src"]).dtype != read.dtype:
        return None
    count = space.shape(given["src"])[dim]
    digits = space.unflatten(read.index[dim], (count, sympy.Integer(step)), keep=read.axes)
    if digits is None or not digits[1].is_number:
        return None
    if digits[1] != start:
        return Read(given["self"], read.index)
    inside = space.holds(sympy.expand(count - last_of(digits[0])) >= 1)
    return _with(read, given["src"], dim, digits[0]) if inside else None


@_rule(aten.select_scatter)
def _one_slab(space: Space, read: Read, keep: Keep) -> Read | None:
    given = arguments(read.node)
    dim = given["dim"] % len(read.index)
    written, index = space.number(given["index"]), read.index[dim]
    if read.node in space.facts.remembered(_stored) or not (written.is_number and written >= 0):
        return None
    slab = Read(given["src"], read.index[:dim] + read.index[dim + 1 :])
    if not index.is_number:  # a write to an empty slice puts the old slab back
        old = _with(read, given["self"], dim, written)
        is_unchanged = follow(space, slab, read.axes) == follow(space, old, read.axes)
        return Read(given["self"], read.index) if is_unchanged else None
    if index != written:
        return Read(given["self"], read.index)
    return slab if slab.dtype == read.dtype else None


class Lookup(NamedTuple):
    """`source[*before, *indices, *after]`: some dimensions are indexed by tensors."""

    source: Node
    before: tuple[sympy.Expr, ...]
    indices: tuple[Read, ...]
    after: tuple[sympy.Expr, ...]
    wraps: bool  # whether a negative index counts from the end


def lookup(read: Read) -> Lookup | None:
    """The parts of an `index`, `index_select`, `embedding` or `gather`."""
    kind, given = operation(read.node), list(read.node.args)
    tensors: list[Any]
    if kind in (aten.index, aten._unsafe_index):
        tensors = list(given[1])  # type: ignore[arg-type]
    elif kind is aten.embedding:
        tensors = [given[1]]
    elif kind in (aten.index_select, aten.gather) and read.index:
        tensors = [None] * (given[1] % len(read.index)) + [given[2]]  # type: ignore[operator]
    else:
        return None
    dims = [dim for dim, tensor in enumerate(tensors) if tensor is not None]
    first, used = dims[0], [tensors[dim] for dim in dims]
    if dims != list(range(first, first + len(dims))):
        return None
    if any(value_of(tensor).dtype not in (torch.int32, torch.int64) for tensor in used):
        return None
    source = source_of(read.node)
    end = len(read.index) - (value_of(source).ndim - first - len(used))
    selected = read if kind is aten.gather else Read(read.node, read.index[first:end])
    indices = tuple(operand(selected, tensor) for tensor in used)
    wraps = kind in (aten.index, aten._unsafe_index)
    return Lookup(source, read.index[:first], indices, read.index[end:], wraps)

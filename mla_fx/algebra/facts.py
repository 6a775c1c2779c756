"""What is known about a graph as a whole: which nodes are equal, and what holds of its sizes."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true
from torch.utils._sympy.functions import FloorDiv

from mla_fx.torch_internals import compilation
from mla_fx.torch_internals.names import OpOverload

aten = torch.ops.aten

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_UNINITIALISED = {aten.empty, aten.empty_strided, aten.empty_permuted, aten.empty_like}


def value_of(node: Node) -> Any:
    """The fake tensor or symbolic number that a node yields."""
    return node.meta.get("val")


def is_tensor(argument: object) -> bool:
    return isinstance(argument, Node) and isinstance(value_of(argument), torch.Tensor)


def operation(node: Node) -> Any:
    """What a node calls, whatever the overload: `aten.mul` for `aten.mul.Scalar`."""
    if node.op != "call_function":
        return None
    return getattr(node.target, "overloadpacket", node.target)


def arguments(node: Node) -> dict[str, Any]:
    """An ATen call's arguments by name, defaults included."""
    named = {}
    for position, formal in enumerate(node.target._schema.arguments):  # type: ignore[union-attr]
        given = position < len(node.args)
        default = node.kwargs.get(formal.name, formal.default_value)
        named[formal.name] = node.args[position] if given else default
    return named


def as_expr(number: Any) -> sympy.Expr:
    """A Python number, a symbolic one, or a node that yields either, in sympy."""
    if isinstance(number, Node):
        number = value_of(number)
    return _divided(number.node.expr) if isinstance(number, SYMBOLIC) else sympy.sympify(number)


@functools.lru_cache(maxsize=4096)
def _divided(size: sympy.Expr) -> sympy.Expr:
    """Carries out the exact divisions that a reshape with -1 leaves, such as `n**2 // n`."""
    for division in size.atoms(FloorDiv):
        if (ratio := sympy.cancel(division.args[0] / division.args[1])).is_integer:
            size = size.xreplace({division: ratio})
    return size


def has_effect(node: Node) -> bool:
    """Whether a node must run even if nothing uses its value."""
    if not node.is_impure():
        return False
    # Fused attention ops are tagged as random.
    is_op = isinstance(node.target, OpOverload)
    return not (is_op and arguments(node).get("dropout_p") == 0)


def data_users(node: Node) -> list[Node]:
    """Those that read its values, and not just its size."""
    return [user for user in node.users if operation(user) is not aten.sym_size]


def reach(
    starts: Iterable[Node],
    neighbours: Callable[[Node], Iterable[Node]],
    passes: Callable[[Node], bool] = lambda node: True,
) -> Iterator[Node]:
    """Each node that is next to a start, or next to a reached node that `passes`; nearest first."""
    seen, pending = set(), deque(starts)
    while pending:
        for node in neighbours(pending.popleft()):
            if node not in seen:
                seen.add(node)
                yield node
                if passes(node):
                    pending.append(node)


def frozen(argument: Any) -> Hashable:
    """A key for a call's arguments that tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if isinstance(argument, list | tuple):
        return tuple(frozen(item) for item in argument)
    if isinstance(argument, dict):
        return tuple((name, frozen(item)) for name, item in sorted(argument.items()))
    if isinstance(argument, Node | sympy.Basic):
        return argument
    return repr(argument)


MEAN_SIZES = "mla_fx_mean_sizes"  # in the meta of a loop's body: over the iterations, by symbol


class Facts:
    """`may_guard` is false where nothing would check a guard, as in an exported program."""

    def __init__(self, graph: Graph, may_guard: bool = True) -> None:
        self.graph = graph
        self.may_guard = may_guard
        self.shape_env: ShapeEnv | None = None
        self._answers: dict[Callable[..., Any], Any] = {}
        self._proofs: dict[sympy.Basic, bool] = {}
        self._hints: dict[sympy.Symbol, sympy.Integer] = {}
        if (number := next(self._symbolic_inputs(), None)) is not None:
            env: Any = number.shape_env
            values = env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val
            self.shape_env = env
            # Not floats, and not the ragged size of a nested tensor.
            self._hints = {symbol: value for symbol, value in values.items() if value.is_Integer}

    def _symbolic_inputs(self) -> Iterator[SymNode]:
        items = self.graph.find_nodes(op="call_function", target=aten._local_scalar_dense.default)
        for node in (*self.graph.find_nodes(op="placeholder"), *items):
            value = value_of(node)
            for number in value.shape if isinstance(value, torch.Tensor) else (value,):
                if isinstance(number, torch.SymInt) and isinstance(number.node, SymNode):
                    yield number.node

    def remembered(self, question: Callable[["Facts"], Any]) -> Any:
        if question not in self._answers:
            self._answers[question] = question(self)
        return self._answers[question]

    def hint(self, expr: sympy.Basic) -> Any:
        """The expression at the sizes of the call being compiled; symbolic if data decides it."""
        return sympy.sympify(expr).xreplace(self._hints)

    def typical(self, expr: sympy.Basic) -> Any:
        """As `hint`, for a judgement of cost."""
        owner = self.graph.owning_module
        means = owner.meta.get(MEAN_SIZES, {}) if owner else {}
        return self.hint(sympy.sympify(expr).xreplace(means))

    def is_data_dependent(self, expr: sympy.Expr) -> bool:
        return bool(expr.free_symbols - self._hints.keys())

    def proves(self, claim: sympy.Basic) -> bool:
        """Whether a claim holds at all sizes but 0, where most claims are about no elements."""
        if not claim.free_symbols or self.shape_env is None:
            return claim == sympy.true
        if claim not in self._proofs:
            self._proofs[claim] = statically_known_true(
                self.shape_env.create_symboolnode(claim)
            ) and all(map(self.proves, self._at_small_sizes(claim, 1)))
        return self._proofs[claim]

    def is_nonnegative(self, number: sympy.Expr) -> bool:
        """At sizes of 0 too. sympy itself would call `size - 1 >= 0` true."""
        return self.proves(sympy.expand(number) >= 0) and all(
            map(self.is_nonnegative, self._at_small_sizes(number, 0))
        )

    def _at_small_sizes(self, expr: sympy.Basic, size: int) -> Iterator[sympy.Basic]:
        """PyTorch traces as if sizes were at least 2. Dynamo guards that, and export does not."""
        if self.may_guard or self.shape_env is None:
            return
        for symbol in expr.free_symbols & self._hints.keys():
            if self.shape_env.var_to_range[symbol].lower == 2:
                try:
                    yield expr.xreplace({symbol: sympy.Integer(size)})
                except ZeroDivisionError:
                    continue  # the program itself cannot run at this size

    def may_assume(self, claim: sympy.Basic) -> bool:
        """Whether a guard on the claim would be checked, and cut no range that the user declared.

        A size that is marked dynamic without a range may be bounded, but not at its present value.
        """
        return self.may_guard and not any(
            has_range or self.hint(claim.xreplace({size: size + 1})) != sympy.true
            for size, has_range in self.declared.items()
            if size in claim.free_symbols
        )

    @functools.cached_property
    def declared(self) -> dict[sympy.Symbol, bool]:
        """The sizes that the user marked dynamic, and whether with a range."""
        return compilation.declared_sizes(self.shape_env)

    def guard(self, claim: sympy.Basic) -> None:
        """Have Dynamo recompile when a claim that is true of this call stops holding."""
        if self.shape_env is not None and not self.proves(claim):
            self.shape_env.evaluate_expr(claim)

    @functools.cached_property
    def equal_sizes(self) -> dict[sympy.Expr, sympy.Expr]:
        """What PyTorch guards but does not solve, such as `n // (n // a) == a`."""
        found: dict[sympy.Expr, sympy.Expr] = {}
        for guard in self.shape_env.guards if self.shape_env else ():
            if isinstance(guard.expr, sympy.Eq) and guard.expr.has(FloorDiv):
                left, right = (_divided(side).xreplace(found) for side in guard.expr.args)
                pair = sympy.fraction(left / right)
                one, other = pair if pair[1] in self._hints else reversed(pair)
                is_size = one in self._hints or isinstance(one, FloorDiv)
                if is_size and other in self._hints:
                    found = {a: b.xreplace({one: other}) for a, b in found.items()} | {one: other}
        return found

    def constant(self, node: Node) -> torch.Tensor | None:
        """The real tensor behind a constant of the graph."""
        if node.op != "get_attr":
            return None
        tensor = functools.reduce(getattr, str(node.target).split("."), self.graph.owning_module)
        return tensor if type(tensor) is torch.Tensor else None

    @functools.cached_property
    def items(self) -> dict[sympy.Expr, Node]:
        """The `.item()` calls, by the symbol that each yields."""
        calls = self.graph.find_nodes(op="call_function", target=aten._local_scalar_dense.default)
        return {as_expr(call): call for call in calls}

    def first_equal(self, node: Node) -> Node:
        """The first node that computes the same value, so that repeated code compares equal."""
        return self._first_equals.get(node, node)

    def equals(self, node: Node) -> list[Node]:
        return self._classes.get(self.first_equal(node), [node])

    @functools.cached_property
    def _first_equals(self) -> dict[Node, Node]:
        first: dict[Node, Node] = {}
        seen: dict[Hashable, Node] = {}
        for node in self.graph.nodes:
            if isinstance(value_of(node), SYMBOLIC) and node.op == "call_function":
                first[node] = seen.setdefault(as_expr(node), node)
            elif _is_repeatable(node):
                inputs = torch.fx.map_arg((node.args, node.kwargs), lambda n: first.get(n, n))
                first[node] = seen.setdefault((node.target, frozen(inputs)), node)
        return first

    @functools.cached_property
    def _classes(self) -> dict[Node, list[Node]]:
        classes = defaultdict(list)
        for node, first in self._first_equals.items():
            classes[first].append(node)
        return classes


def _is_repeatable(node: Node) -> bool:
    if node.op != "call_function" or operation(node) in _UNINITIALISED:
        return False
    if not isinstance(node.target, OpOverload):
        return getattr(node.target, "__module__", None) == "_operator"
    return (
        node.target.namespace in ("aten", "prims", "mla_fx")
        and not node.target._schema.is_mutable
        and torch.Tag.nondeterministic_seeded not in node.target.tags
    )

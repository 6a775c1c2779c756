"""`weights[ids]`, wherever it comes between the stored tensors and the product."""

import sympy

from mla_fx.algebra.formulas import Tracer
from mla_fx.algebra.movement import follow, lookup
from mla_fx.algebra.reads import Group, Read, Space, axes_of
from mla_fx.formats import TABLE_SHAPES
from mla_fx.patterns.experts.numbers import unchanged
from mla_fx.patterns.experts.sorting import Sorting


class Picks(Tracer):
    """Goes through each lookup by the same expert numbers. The first one met decides which.

    Behind such a lookup, a read runs over all of the experts, along `among`.
    """

    def __init__(self, space: Space) -> None:
        super().__init__(space, TABLE_SHAPES)
        self.experts: Read | None = None
        self.count: sympy.Expr | None = None
        self._sorted_by: tuple[Sorting, sympy.Expr] | None = None  # and the row

    @property
    def among(self) -> Group:
        return () if self.count is None else axes_of(self.which(self.count))

    def which(self, count: sympy.Expr) -> sympy.Expr:
        self.count = count
        return self.space.axis("expert", count)

    def take_unsorted(self, sorting: Sorting, row: sympy.Expr) -> None:
        """The graph's rows are sorted, and the op's will not be."""
        self._sorted_by = sorting, row
        self.experts = unchanged(self.space, Read(sorting.experts, (row,)))

    def through(self, read: Read) -> Read | None:
        """The read of the stack that `read` is picked from."""
        if (found := lookup(read)) is None or len(found.indices) != 1:
            return None
        experts: Read | None = unchanged(self.space, found.indices[0])
        if experts and self._sorted_by:
            experts = self._sorted_by[0].unsorted(experts, self._sorted_by[1])
            experts = experts and unchanged(self.space, experts)
        within = {*axes_of(*found.before, *found.after)}
        if experts is None or not within or within & {*experts.axes} or within & {*self.among}:
            return None
        count = self.space.shape(found.source)[len(found.before)]
        if self.count is not None:
            # A negative number would mean another expert in a longer stack.
            if experts != self.experts or not self.space.holds(sympy.Eq(count, self.count)):
                return None
            count = self.count
        self.experts = experts
        source = Read(found.source, (*found.before, self.which(count), *found.after))
        return follow(self.space, source)

    def _origin(self, read: Read) -> Read:
        read = super()._origin(read)
        source = self.through(read)
        return read if source is None else self.origin(source)

"""All that a trace read from outside, as a list of look-ups and of tests on their results."""

from collections.abc import Callable
from typing import Any

Test = Callable[[Any], bool]

MISSING = object()


class Guards:
    """A place is the number of a look-up. Place 0 holds the function and its arguments."""

    def __init__(self) -> None:
        self._lookups: list[tuple[int, Callable[[Any], Any]]] = []
        self._tests: list[Test | None] = []
        self._relations: list[tuple[int, int, Callable[[Any, Any], bool]]] = []
        self._distinct: list[int] = []

    def add(self, parent: int, fetch: Callable[[Any], Any]) -> int:
        self._lookups.append((parent, fetch))
        self._tests.append(None)
        return len(self._lookups)

    def require(self, place: int, test: Test) -> None:
        earlier = self._tests[place - 1]
        self._tests[place - 1] = (lambda x: earlier(x) and test(x)) if earlier else test

    def relate(self, place: int, other: int, test: Callable[[Any, Any], bool]) -> None:
        self._relations.append((place, other, test))

    def require_distinct(self, place: int) -> None:
        """From the objects at all other such places."""
        self._distinct.append(place)

    def values(self, root: Any) -> list[Any] | None:
        """What lies at each place in this call, or None if a test fails."""
        found = [root]
        for (parent, fetch), test in zip(self._lookups, self._tests, strict=True):
            value = fetch(found[parent])
            if test is not None and not test(value):
                return None
            found.append(value)
        if not all(test(found[place], found[other]) for place, other, test in self._relations):
            return None
        distinct = {id(found[place]) for place in self._distinct}
        return found if len(distinct) == len(self._distinct) else None

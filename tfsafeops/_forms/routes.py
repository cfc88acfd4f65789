"""Keeping a form small where a weight's transforms branch and join again and again.

Each route from a use to the weight brings a copy of that use's terms, so `w + f(w)` doubles them.
"""

import collections
from typing import DefaultDict, Hashable

from tfsafeops._forms.form import Dense, Form, Scaled, opaque

_MAX_COPIES = 8


class Routes:
    """Counts, for each tensor, the uses that it leads to and the routes to them."""

    def __init__(self) -> None:
        self._routes: DefaultDict[Hashable, int] = collections.defaultdict(int)
        self._uses: DefaultDict[Hashable, int] = collections.defaultdict(int)  # a bit for each
        self._next_use = 1

    def add_use(self, tensor: Hashable) -> None:
        self._routes[tensor] += 1
        self._uses[tensor] |= self._next_use
        self._next_use <<= 1

    def extend(self, tensor: Hashable, source: Hashable) -> None:
        self._routes[source] += self._routes[tensor]
        self._uses[source] |= self._uses[tensor]

    def bounded(self, tensor: Hashable, form: Form) -> Form:
        """Return `tensor`'s `form`, as a single term if it holds too many copies."""
        if self._routes[tensor] <= _MAX_COPIES * bin(self._uses[tensor]).count("1"):
            return form
        self._routes[tensor] = 1
        return form if isinstance(form, (Dense, Scaled)) else opaque(form)

"""Cancel a set of unrelated coroutines together, as a shutdown does."""

from collections.abc import Iterator
from contextlib import contextmanager

import anyio


class CancellationGroup:
    """Cancel scopes that one call cancels together. For the event loop only."""

    def __init__(self) -> None:
        self.is_cancelled = False
        self._scopes: set[anyio.CancelScope] = set()

    @contextmanager
    def open_scope(self) -> Iterator[None]:
        """Run the block in a cancel scope. If the group cancels it, execution resumes after it."""
        with anyio.CancelScope() as scope:
            if self.is_cancelled:
                scope.cancel()
            self._scopes.add(scope)
            try:
                yield
            finally:
                self._scopes.remove(scope)

    def cancel_scopes(self) -> None:
        """Cancel every open scope, and every scope that is opened later."""
        self.is_cancelled = True
        for scope in self._scopes:
            scope.cancel()

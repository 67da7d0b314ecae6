"""Noticing tests that are added to `session.items` once the run is under way. Plain pytest would run them."""

from collections import Counter

import pytest

from outlast._system.quantities import some_of


class AddedTests:
    def __init__(self, session: pytest.Session) -> None:
        self._session = session
        self._known = list(session.items)

    def take(self) -> str | None:
        """Return an error that names the tests added since the last call, or None. It is cheap if there are none."""
        items, known = self._session.items, self._known
        if len(items) == len(known) and items[-1:] == known[-1:]:
            return None
        self._known = list(items)
        if not (added := [item.nodeid for item in (Counter(items) - Counter(known))]):
            return None
        return f"{some_of(added)} came into session.items during the run, where outlast cannot run it"

"""Noticing tests that are added to `session.items` once the run is under way. Plain pytest would run them."""

from collections import Counter
from collections.abc import Sequence

import pytest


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
        return f"{list_tests(added)} came into session.items during the run, where outlast cannot run it"


def list_tests(nodeids: Sequence[str]) -> str:
    first = ", ".join(nodeids[:3])
    return f"{first} and {len(nodeids) - 3} more" if len(nodeids) > 3 else first

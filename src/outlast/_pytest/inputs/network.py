"""Noticing when Python code talks to anything outside its own process, whose answers no file records."""

import _socket
import contextlib
import weakref
from typing import Any

from outlast._pytest.common import audit

_THIS_MACHINE = (None, "", "localhost", "127.0.0.1", "::1", "0.0.0.0", "::")


class Network:
    def __init__(self) -> None:
        self._peer: str | None = None
        self._bound: weakref.WeakSet[_socket.socket] = weakref.WeakSet()
        self._stops = [
            audit.listen("socket.bind", self._on_bind),
            audit.listen("socket.getaddrinfo", self._on_name),
            *(audit.listen(f"socket.{call}", self._on_peer) for call in ("connect", "sendto", "sendmsg")),
        ]

    def take(self) -> str | None:
        """One of the addresses to which this process has talked since the last call."""
        peer, self._peer = self._peer, None
        return peer

    def close(self) -> None:
        for stop in self._stops:
            stop()

    def _on_bind(self, socket: _socket.socket, address: Any) -> None:
        with contextlib.suppress(TypeError):  # a bare `_socket.socket` has no weak references
            self._bound.add(socket)

    def _on_name(self, host: Any, *_: object) -> None:
        """A test that skips because a name cannot be resolved never gets as far as connecting."""
        if host not in _THIS_MACHINE:
            self._peer = str(host)

    def _on_peer(self, socket: _socket.socket, address: Any) -> None:
        if address is not None and not self._is_served_here(address):
            self._peer = ":".join(map(str, address[:2])) if isinstance(address, tuple) else str(address)

    def _is_served_here(self, address: Any) -> bool:
        for server in list(self._bound):
            with contextlib.suppress(OSError, IndexError):  # it has been closed
                own = server.getsockname()
                if not (isinstance(address, tuple) and isinstance(own, tuple)):
                    if own == address:
                        return True
                elif address[0] in _THIS_MACHINE and address[1] == own[1]:
                    return True
        return False

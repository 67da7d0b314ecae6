"""Noticing when code talks to anything outside its own process, whose answers no file records."""

import _socket
import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

from outlast._pytest.common import audit
from outlast._pytest.inputs.children import Children
from outlast._pytest.inputs.native_connections import NativeConnections

_THIS_MACHINE = (None, "", "localhost", "127.0.0.1", "::1", "0.0.0.0", "::")


class Network:
    def __init__(self, harmless: Sequence[str], children: Children) -> None:
        self._native = NativeConnections(harmless)
        self.is_native = False  # native code other than Python's own may have run
        self._children = children
        self._peer: str | None = None
        self._own_connections = 0  # by TCP, to this process's own servers
        self._bound: weakref.WeakSet[_socket.socket] = weakref.WeakSet()
        self._stops = [
            audit.listen("socket.bind", self._on_bind),
            audit.listen("socket.getaddrinfo", self._on_name),
            audit.listen("socket.connect", self._on_connect),
            *(audit.listen(f"socket.{call}", self._on_peer) for call in ("sendto", "sendmsg")),
        ]

    def take(self) -> str | None:
        """In words, how this process has talked to the outside since the last call, or may have."""
        peer, self._peer = self._peer, None
        suspect = self.take_suspect()
        if peer:
            return f"talks to {peer}"
        return suspect and f"may have made a connection through `{suspect}` (see outlast_ignore_connections)"

    def take_suspect(self) -> str | None:
        """What may have made a connection that this machine has opened since the last call."""
        unexplained, self._own_connections = self._native.take_count() - self._own_connections, 0
        has_children = self._children.take("connections")
        return self._native.suspect(self.is_native, has_children) if unexplained > 0 else None

    def note_native_code(self) -> None:
        self.is_native = True

    def note_symbol(self, name: str) -> None:
        self.note_native_code()
        if name in ("connect", "syscall"):
            self._native.called_directly = name

    def look_at_sockets(self) -> None:
        """Note the peer of a connection that is open now, if native code could have made it."""
        for own, peer in self._native.addresses() if self.is_native else ():
            is_ours = self._is_served_here(own) or self._is_served_here(peer)
            if not is_ours and self._native.suspect(is_native=True, has_children=False):
                self._peer = _in_words(peer)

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

    def _on_connect(self, socket: _socket.socket, address: Any) -> None:
        self._on_peer(socket, address)
        self._own_connections += isinstance(address, tuple) and socket.type == _socket.SOCK_STREAM

    def _on_peer(self, socket: _socket.socket, address: Any) -> None:
        if address is not None and not self._is_served_here(address):
            self._peer = _in_words(address)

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


def _in_words(address: Any) -> str:
    return ":".join(map(str, address[:2])) if isinstance(address, tuple) else str(address)

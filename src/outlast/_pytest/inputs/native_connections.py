"""Signs that native code or a child process has made a connection, for which there is no audit event.

The kernel counts the TCP connections that a machine opens, but does not say who opened them. So whatever could have
done it is a suspect. A socket that this process still has open says more.
"""

import _socket
import contextlib
import fnmatch
import functools
import stat
import struct
from collections.abc import Iterator, Sequence
from typing import Any

from outlast._pytest.common.descriptors import loaded_code, open_descriptors
from outlast._system.unpatched import kernel_text, real

CHILDREN = "children"
# Python's and the system's own, and those that connect only to a device or to the other ranks of a test.
_HARMLESS = """
    python* libpython* _socket.* _ssl.* _psutil* ld-* libc.* libc-* libssl* libcrypto* libnss* libresolv* libnsl*
    libtirpc* libkrb5* libuuid* lib?san.* libsystemd* libtorch* libc10* libshm.* libgloo* libcu[!rp]* libcupti*
    libcurand* libnv* libnccl* librccl* libhsa* libamd* librocm* libtriton* libmpi* libopen-pal* libopen-rte* libpmix*
    libevent* libuc[mpst].* libfabric* libibverbs* librdmacm* libhwloc* mca_*
""".split()  # noqa: SIM905
_SYSTEM_SERVICES = ("/sss/", "/nscd/", "/systemd/", "/dev/log", "nvidia")  # in the names of their sockets
_ELF_HEADER, _ELF_SECTION = struct.Struct("=40xQ12xH"), struct.Struct("=4xI16xQQI20x")
_ELF_SYMBOL = struct.Struct("=I2xH16x")  # where its name begins, and its section
_DYNAMIC_SYMBOLS, _UNDEFINED = 11, 0


class NativeConnections:
    def __init__(self, harmless: Sequence[str]) -> None:
        """`harmless` has patterns of libraries' names, or `CHILDREN`."""
        self._harmless = [*_HARMLESS, *harmless]
        self._sockets = {each.identity for each in open_descriptors()}
        self._count = _opened_by_this_machine()
        self.called_directly: str | None = None  # a function that connects, through ctypes

    def take_count(self) -> int:
        """How many TCP connections this machine has opened since the last call."""
        earlier, self._count = self._count, _opened_by_this_machine()
        return self._count - earlier

    def addresses(self) -> Iterator[tuple[Any, Any]]:
        """Our own address and the peer's, for each socket that is connected now and was not inherited."""
        for each in open_descriptors():
            if stat.S_ISSOCK(each.status.st_mode) and each.identity not in self._sockets:
                with contextlib.suppress(OSError), _borrowed(each.number) as socket:
                    peer = socket.getpeername()
                    is_of_the_kernel = isinstance(peer, tuple) and isinstance(peer[0], int)  # netlink
                    if (
                        peer
                        and not is_of_the_kernel
                        and not any(name in str(peer) for name in _SYSTEM_SERVICES)
                    ):
                        yield socket.getsockname(), peer

    def suspect(self, is_native: bool, has_children: bool) -> str | None:
        """What could have made a connection unheard."""
        found = [CHILDREN] if has_children else []
        if is_native:
            found += [self.called_directly] if self.called_directly else []
            found += sorted(loaded_code())
        for path in found:
            name = path.rpartition("/")[2]
            is_harmless = any(fnmatch.fnmatchcase(name, pattern) for pattern in self._harmless)
            if not is_harmless and (name == path or _can_connect(path)):
                return name
        return None


@contextlib.contextmanager
def _borrowed(descriptor: int) -> Iterator[_socket.socket]:
    # With this flag, Python takes the socket for non-blocking already, and leaves its mode as it is.
    probe = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK, 0, descriptor)
    try:
        yield probe
    finally:
        probe.detach()


def _opened_by_this_machine() -> int:
    try:
        names, values = (
            line.split() for line in kernel_text("/proc/net/snmp").splitlines() if line[:4] == "Tcp:"
        )
        return int(values[names.index("ActiveOpens")])
    except ValueError:  # a sandbox hides it, so there may always have been one
        return real.file_clock()


@functools.cache
def _can_connect(library: str) -> bool:
    """Whether it takes `connect` from another library, or cannot be read."""
    try:
        with real.FileIO(library) as file:
            read = functools.partial(real.pread, file.fileno())
            start, count = _ELF_HEADER.unpack(read(_ELF_HEADER.size, 0))
            sections = list(_ELF_SECTION.iter_unpack(read(count * _ELF_SECTION.size, start)))
            _, at, size, link = next(each for each in sections if each[0] == _DYNAMIC_SYMBOLS)
            _, names_at, names_size, _ = sections[link]
            symbols, names = _ELF_SYMBOL.iter_unpack(read(size, at)), read(names_size, names_at)
    except (OSError, OverflowError, IndexError, StopIteration, struct.error):
        return not library.endswith(" (deleted)") or ".so" in library  # a JIT's code is in such files
    return any(names.startswith(b"connect\0", name) for name, section in symbols if section == _UNDEFINED)

"""The pools of threads that OpenMP and BLAS keep in a worker: limiting them, and noticing that they are at work."""

import contextlib
import sys
import threading
from pathlib import PurePath

from outlast._pytest.common.descriptors import loaded_code
from outlast._system.unpatched import kernel_text, real

# Libraries read these as they are loaded.
VARIABLES = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS"),
    *("VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS"),
)
_LIBRARIES = ("libgomp", "libomp", "libiomp", "openblas", "libmkl", "libblis")
_BUSY = 0.2  # seconds of CPU; OpenBLAS's threads spin for less as they start


def limit(count: int) -> None:
    """Limit the libraries that are loaded already, and so will not read the variables again."""
    if _has_pools():
        import threadpoolctl

        threadpoolctl.threadpool_limits(count)
    if "torch._C" in sys.modules:
        # It has an MKL of its own, which threadpoolctl cannot find.
        sys.modules["torch"].set_num_threads(count)


def busy_pool() -> tuple[int, float]:
    """How many threads that are not Python's have been at work, and their seconds of CPU. None count without a pool."""
    # A green thread has no id.
    pythons = {str(getattr(thread, "native_id", "")) for thread in threading.enumerate()}
    pythons.add(str(real.getpid()))
    times = []
    with contextlib.suppress(OSError):  # there is no /proc
        for thread in set(real.listdir("/proc/self/task")) - pythons:
            if fields := kernel_text(f"/proc/self/task/{thread}/schedstat").split():
                times.append(int(fields[0]) / 1e9)
    busy = [seconds for seconds in times if seconds > _BUSY]
    return (len(busy), sum(busy)) if busy and _has_pools() else (0, 0.0)


def _has_pools() -> bool:
    return any(name in PurePath(path).name for path in loaded_code() for name in _LIBRARIES)

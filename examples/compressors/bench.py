"""`bench.py make KIND FILE` writes an input. `bench.py measure FILE CODEC LEVEL` packs and unpacks it."""

import importlib
import random
import sys
import sysconfig
import time
from pathlib import Path

SIZE = 600_000  # bytes
LEVEL_KEYWORDS = {"zlib": "level", "bz2": "compresslevel", "lzma": "preset"}


def make(kind, file):
    if kind == "source":
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        content = b"".join(module.read_bytes() for module in modules)
    else:
        dice = random.Random(0)
        rows = (
            f"{tick},sensor-{dice.randrange(8)},{dice.gauss(20, 2):.1f},ok\n" for tick in range(SIZE // 15)
        )
        content = "".join(rows).encode()
    Path(file).write_bytes(content[:SIZE])


def measure(file, name, level):
    codec, content = importlib.import_module(name), Path(file).read_bytes()
    start = time.perf_counter()
    packed = codec.compress(content, **{LEVEL_KEYWORDS[name]: int(level)})
    middle = time.perf_counter()
    unpacked = codec.decompress(packed)
    end = time.perf_counter()
    print(f"ratio: {len(content) / len(packed):.3f}")
    print(f"pack: {len(content) / 1e6 / (middle - start):.2f} MB/s")
    print(f"unpack: {len(content) / 1e6 / (end - middle):.2f} MB/s")
    print(f"round trip: {'same' if unpacked == content else 'DIFFERENT'}")


if __name__ == "__main__":
    {"make": make, "measure": measure}[sys.argv[1]](*sys.argv[2:])

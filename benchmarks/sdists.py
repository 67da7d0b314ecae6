"""Real projects' source releases, unpacked to be edited."""

import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

_ARCHIVES = Path.home() / ".cache/outlast-benchmarks/sdists"


def unpack(name: str, version: str, folder: Path) -> Path:
    archive = _ARCHIVES / f"{name}-{version}.tar.gz"
    if not archive.exists():
        only_source = ("--no-deps", f"--no-binary={name}", f"{name}=={version}")
        subprocess.run(
            [sys.executable, "-m", "pip", "download", "-qq", "--dest", _ARCHIVES, *only_source], check=True
        )
    subprocess.run(["tar", "--no-same-owner", "-xf", archive, "-C", folder], check=True)
    return folder / f"{name}-{version}"


def build(library: Path, sources: Sequence[Path], *flags: str) -> None:
    """Link an extension module, after compiling those of its C files that are newer than their object files."""
    objects = [source.with_suffix(".o") for source in sources]
    for source, made in zip(sources, objects, strict=True):
        if not made.exists() or made.stat().st_mtime_ns < source.stat().st_mtime_ns:
            include = f"-I{sysconfig.get_path('include')}"
            subprocess.run(["cc", "-c", "-w", "-fPIC", include, *flags, source, "-o", made], check=True)
    subprocess.run(["cc", "-shared", *objects, "-o", library], check=True)

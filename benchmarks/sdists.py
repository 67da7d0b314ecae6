"""Real projects' source releases, unpacked to be edited."""

import subprocess
import sys
import sysconfig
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


def build(root: Path, name: str, optimisation: str) -> None:
    """Link `source/*.c`, if there is any, as the extension `_NAME`. Only the files that have changed are compiled."""
    sources = sorted(root.glob("source/*.c"))
    objects = [source.with_suffix(".o") for source in sources]
    for source, made in zip(sources, objects, strict=True):
        if not made.exists() or made.stat().st_mtime_ns < source.stat().st_mtime_ns:
            include = f"-I{sysconfig.get_path('include')}"
            subprocess.run(["cc", "-c", "-w", "-fPIC", include, optimisation, source, "-o", made], check=True)
    if objects:
        subprocess.run(["cc", "-shared", *objects, "-o", root / f"_{name}.so"], check=True)

"""Real projects' source releases, unpacked to be edited."""

import subprocess
import sys
from pathlib import Path


def unpack(name: str, version: str, folder: Path) -> Path:
    archives = folder / f"{name}-archives"
    only_source = ("--no-deps", f"--no-binary={name}", f"{name}=={version}")
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "-qq", "--dest", archives, *only_source], check=True
    )
    subprocess.run(["tar", "--no-same-owner", "-xf", next(archives.iterdir()), "-C", folder], check=True)
    return folder / f"{name}-{version}"

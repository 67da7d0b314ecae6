"""Runs the named benchmarks, or all, and prints a table. Exits 1 if a target is missed.

A benchmark is a module here with `run(folder: Path) -> Iterator[Row]`; `folder` is empty and temporary.
"""

import argparse
import importlib
import pkgutil
import sys
import tempfile
from pathlib import Path

import benchmarks


def main() -> int:
    names = [found.name for found in pkgutil.iter_modules(benchmarks.__path__) if found.name != "__main__"]
    modules = {name: importlib.import_module(f"benchmarks.{name}") for name in names}
    known = [name for name, module in modules.items() if hasattr(module, "run")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=benchmarks.__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(known)}")
    chosen = parser.parse_args().names or known
    if unknown := set(chosen) - set(known):
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")

    print("| Work | Measured | Spread | Target | Detail |\n|---|---|---|---|---|", flush=True)
    missed = False
    for name in chosen:
        with tempfile.TemporaryDirectory(prefix=f"outlast-{name}-") as folder:
            for row in modules[name].run(Path(folder)):
                target = "" if row.target is None else f"{row.target:g}{' **missed**' * row.missed}"
                cells = [row.work, f"{row.value:.3g} {row.unit}", row.spread, target, row.detail]
                print(f"| {' | '.join(cells)} |", flush=True)
                missed |= row.missed
    return int(missed)


sys.exit(main())

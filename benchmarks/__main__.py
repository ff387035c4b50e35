"""Runs the named benchmarks, or all of them, each in a process of its own."""

from __future__ import annotations

import importlib
import pkgutil
import subprocess
import sys

import benchmarks


def main(subjects: list[str]) -> int:
    found = (module.name for module in pkgutil.iter_modules(benchmarks.__path__))
    known = [name for name in found if name != "harness" and not name.startswith("_")]
    if unknown := set(subjects) - set(known):
        sys.exit(f"no benchmark called {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    if len(subjects) == 1:
        results = importlib.import_module(f"benchmarks.{subjects[0]}").measure()
        print(*results, sep="\n", flush=True)
        return int(not all(result.met for result in results))
    codes = [subprocess.call([sys.executable, "-m", "benchmarks", name]) for name in subjects or known]
    return int(any(codes))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

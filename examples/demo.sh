#!/bin/sh
# What `make demo` runs, from the project's root, with outlast on PATH. All that it writes is under build/demo.
set -eu

say() { printf '\n%s\n\n' "$*"; }
show() { echo "\$ $*" && "$@"; }

rm -rf build/demo
mkdir -p build/demo
cp -R examples/pytest examples/compressors build/demo
cd build/demo

say "1. A suite with a test that poisons its process, one that crashes, and two that fight over a device."
status=0
(cd pytest && show python -m pytest --outlast-jobs 2 --outlast-diagnose --tb=no --junitxml results.xml) || status=$?
grep -q 'errors="0" failures="2" skipped="0" tests="24"' pytest/results.xml && [ $status = 1 ] ||
    { echo "The suite did not end as it should." >&2 && exit 1; }
say "Two tests failed, and both are really broken. The poisoner's worker was replaced, so the 20 good kernels passed.
The crash failed one test and no other. A test that lost the race for the device passed when it was retried
alone: it is listed as flaky, with the test that it lost to. Plain pytest fails the 20 kernels, then dies."

say "2. A campaign that measures Python's compressors over levels and inputs."
show outlast run compressors/outlast.toml
say "Every attempt is in a ledger, so the same command now has nothing to do. After a kill it would carry on."
show outlast run compressors/outlast.toml

say "3. Its report."
show outlast report compressors/outlast.toml --html report
say "Open build/demo/report/index.html"

#!/bin/sh
# What `make demo` runs, from the project's root, with outlast on PATH. All that it writes is under build/demo.
set -eu

say() { printf '\n%s\n\n' "$*"; }
show() { echo "\$ $*" && "$@"; }

# Other plugins may be installed, and would talk over the story.
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTEST_ADDOPTS="-p outlast"

rm -rf build/demo
mkdir -p build/demo
cp -R examples/pytest examples/store build/demo
cd build/demo
# The suite's failures are not those of the commit of outlast that it lies in.
export GIT_CEILING_DIRECTORIES="$PWD"

say "1. A suite with a test that poisons its process, one that crashes, and two that fight over a device."
status=0
(cd pytest && show pytest -q --outlast-jobs 2 --outlast-diagnose --tb=no --junitxml results.xml) || status=$?
grep -q 'errors="0" failures="2" skipped="0" tests="24"' pytest/results.xml && [ $status = 1 ] ||
    { echo "The suite did not end as it should." >&2 && exit 1; }
say "Two tests failed, and both are really broken. The poisoner's worker was replaced, so the 20 good kernels passed.
The crash failed one test and no other. A test that lost the race for the device passed when it was retried
alone: it is listed as flaky, with the test that it lost to. Plain pytest fails the 20 kernels, then dies."

say "2. A benchmark that follows a repository for four nights."
cd store
sh history.sh
for night in monday tuesday wednesday thursday; do
    git -C upstream reset --quiet --hard $night
    outlast run >>nights.log || [ $night = thursday ]
    echo "$night: $(grep ' cells: ' nights.log | tail -1)"
done

say "On Wednesday one engine got slower, and on Thursday the other broke. Each night brought two commits, so which was it?"
last_lines() { echo "\$ $*" && "$@" | tail -3; }
last_lines outlast bisect 'bench[engine=hashed,keys=20000]' --metric ops --good tuesday --bad wednesday
last_lines outlast bisect 'bench[engine=sorted,keys=80000]' | tee answer
grep -q 'Keep keys in two bytes' answer || { echo "The bisection did not end as it should." >&2 && exit 1; }
cd ..

say "3. The reports, which say what broke, why, and since which commit."
show outlast report --state pytest/.pytest_cache/d/outlast --html pytest-report
show outlast report store/outlast.toml --html report
say "Open build/demo/pytest-report/index.html and build/demo/report/index.html"

"""Which lines of a log a report shows as the reason for a failure."""

import shutil
import subprocess
import sys

import pytest

from outlast._report.campaign.excerpts import gist, matching, troubled


def first(log):
    return gist(troubled([log.splitlines()]))[0].text


@pytest.mark.parametrize(
    ("before", "reason", "after"),
    [
        (
            "gcc -Wfatal-errors -fexceptions -c abort.c",
            "abort.c:3:20: error: 'x' undeclared",
            "make: *** Error 1",
        ),
        ("a.c:1:5: warning: unused variable 'fatal'", "a.c:2:10: fatal error: x.h: No such file", ""),
        ("", "a.c:(.text+0xa): undefined reference to `g'", "collect2: error: ld returned 1 exit status"),
        (
            "rustc -C panic=abort a.rs",
            "error[E0308]: mismatched types",
            "error: aborting due to 1 previous error",
        ),
        (
            "test exception_handling ... ok\ntest abort ... ok\ntest sums ... FAILED",
            "thread 'sums' (16714) panicked at t.rs:1:122:",
            "test result: FAILED. 2 passed; 1 failed\nerror: test failed, to rerun pass `--lib`",
        ),
        (
            "Loading ExceptionMapper, -XX:+ExitOnOutOfMemoryError",
            'Exception in thread "main" java.lang.IllegalStateException: no config',
            '\tat A.main(A.java:1)\nCaused by: java.lang.NumberFormatException: For input string: "x"',
        ),
        (
            "",
            "B.java:1: error: incompatible types",
            "void main() throws Exception {\nerror: compilation failed",
        ),
        ("a.py::test_exception PASSED  [ 33%]", "E   assert (1 + 1) == 3", "a.py:3: AssertionError"),
        ("[ RUN      ] Death.Abort\n[       OK ] Death.Abort (0 ms)", "t.cc:9: Failure", "[  FAILED  ] A.B"),
        (
            "=== RUN   TestPanic\n--- PASS: TestPanic (0.00s)",
            "panic: runtime error: index out of range",
            "FAIL",
        ),
        ('+ echo "error: on purpose"', "WARNING: ThreadSanitizer: data race (pid=9)", ""),
        ("errors: 0, failed: 0, no error in /var/fatal/x", "the worker was killed", "1 failed"),
        ("", "\x1b[1m\x1b[31merror\x1b[0m: linking failed", ""),
    ],
)
def test_the_reason_is_told_from_what_only_has_its_words(before, reason, after):
    assert first(f"{before}\n{reason}\n{after}") == reason


def test_the_logs_of_real_programs(tmp_path):
    def log_of(script, source):
        (tmp_path / "abort.c").write_text(source)
        done = subprocess.run(
            ["sh", "-xc", f"exec 2>&1; {script}"], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode
        return done.stdout

    handled = (
        "import logging\nfor _ in range(9):\n  try: {}[1]\n  except KeyError: logging.exception('a miss')\n"
    )
    assert first(log_of(f"{sys.executable} abort.c", handled + "raise OSError('no')")) == "OSError: no"
    if not shutil.which("gcc"):
        pytest.skip("no gcc")
    log = log_of("LC_ALL=C gcc -Wfatal-errors -fexceptions abort.c", "int main() { return x; }")
    assert "error: 'x' undeclared" in first(log)
    source = "#include <stdlib.h>\nint main() { char *p = malloc(4); free(p); return p[1]; }"
    log = log_of("gcc -w -fsanitize=address abort.c && ASAN_OPTIONS=abort_on_error=0 ./a.out", source)
    assert "ERROR: AddressSanitizer: heap-use-after-free" in first(log)


def test_of_a_long_line_the_part_that_tells_is_shown():
    line = f"{'x' * 100_000} error: the disk is full {'y' * 100_000}"
    for (found,) in (troubled([[line]]), matching([[line]], ["disk"], last=False)):
        assert "error: the disk is full" in found.text and len(found.text) <= 500

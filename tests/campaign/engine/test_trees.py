"""Each cell's own copy of the checkout."""

import os
import time

from outlast._campaign.supervisor.folders import mirror
from seeds import seeded

MAKE = 'cd "$OUTLAST_CHECKOUT"; test -e prog || echo "$flag" > prog'


def test_cells_that_build_in_the_checkout_get_their_own_and_their_needs(project, upstream):
    upstream.commit(tracked="x")
    check = 'test "$(cat "$OUTLAST_CHECKOUT/prog")" = "$flag"'
    project.campaign(
        f"""
        source.repo = "upstream"
        jobs.lib = {{ matrix.flag = [1, 2], build = '{MAKE}' }}
        jobs.tool.build = 'touch "$OUTLAST_CHECKOUT/tool"'
        jobs.alone = {{ matrix.flag = [1, 2, 3], run = '{MAKE}; {check}; git diff-index --quiet HEAD; rm tracked' }}
        [jobs.test]
        needs = ["lib", "tool"]
        matrix = {{ n = [1, 2, 3], flag = [1, 2] }}
        run = '''
        {check}; (cd "$OUTLAST_CHECKOUT"; rm tool; echo spoilt >> prog; stat -c %i .) >> trees
        test ! -e broken
        '''
        """,
        slots=1,
    )
    broken = project.write("broken")
    project.sweep(75)
    assert len(project.lines("trees")) == 6 and len(set(project.lines("trees"))) <= 2
    broken.unlink()
    project.sweep()
    assert not list(project.root.glob(".outlast/trees/*/*"))
    assert len(project.cells()["lib[flag=1]"]["attempts"]) == 1


def listing(root):
    def describe(path):
        if path.is_symlink():
            return str(path.readlink())
        return path.is_dir() or (path.read_text(), path.stat().st_mode, path.stat().st_mtime_ns)

    return {path.relative_to(root): describe(path) for path in root.rglob("*")}


def test_a_mirror_undoes_any_change(tmp_path):
    def scramble(root):
        for _ in range(random.randint(1, 8)):
            path = root.joinpath(*random.choices("abc", k=random.randint(1, 2)))
            if path.parent.is_symlink() or not path.parent.is_dir() or path.is_dir():
                continue
            if path.is_file() and random.random() < 0.5:  # the same size and time, with other contents
                before = path.stat()
                path.write_text(random.choice("xyz"))
                os.utime(path, ns=(0, before.st_mtime_ns))
                continue
            path.unlink(missing_ok=True)
            random.choice([path.mkdir, lambda: path.write_text("x"), lambda: path.symlink_to("nowhere")])()  # noqa: B023

    for number, random in enumerate(seeded(100)):  # noqa: B007
        (source := tmp_path / f"source{number}").mkdir()
        scramble(source)
        mirror([str(source)], str(target := tmp_path / f"target{number}"), 0)
        copied_at = time.time_ns()
        time.sleep(0.012)  # the file system's clock ticks more coarsely
        scramble(target)
        mirror([str(source)], str(target), copied_at)
        assert listing(target) == listing(source)

"""The plan, against a pipeline that runs nothing."""

import ast
from types import SimpleNamespace

from harness import REPOSITORY
from outlast._campaign.config.cells import Cell, Group
from outlast._campaign.config.job import Job
from outlast._campaign.config.needs import blockers, needed_by, pick
from outlast._campaign.engine.plan import Plan
from outlast._campaign.engine.work import Work
from outlast._ledger.campaign.rows import CellState

SCOPE = SimpleNamespace(fingerprint=lambda cell: cell.id, revision="")


def cell(name, *groups):
    return Cell(name, "job", Job(run="true"), {}, needs=tuple(Group("job", each) for each in groups))


class Driver:
    def __init__(self, *cells):
        self.works, self.started, self.ended = {}, [], []
        self.pipeline = pipeline = SimpleNamespace(
            start=lambda works: self.started.extend(work.cell for work in works), withdraw=lambda work: None
        )
        self.plan = Plan(None, None, None, pipeline)
        self.add(*cells)

    def add(self, *cells):
        self.works |= {each: Work(each, SCOPE, CellState(each.id, each.id, "")) for each in cells}
        self.plan.add([self.works[each] for each in cells], lambda work: self.ended.append(work.cell))

    def end(self, cell, passes):
        """Returns the cells that start because of it."""
        self.started.clear()
        self.works[cell].state.passes = passes
        self.pipeline.on_end(self.works[cell])
        return self.started.copy()


def test_a_cell_is_ready_once_every_member_of_every_group_has_passed():
    a, b, c = cell("a"), cell("b"), cell("c")
    last = cell("last", [a, b], [b, c])
    driver = Driver(a, b, c, last)
    assert driver.started == needed_by(last) == [a, b, c]
    assert [driver.end(each, 1) for each in (a, b, c)] == [[], [], [last]]


def test_a_need_that_is_not_in_the_plan_holds_nobody_back():
    user = cell("user", [cell("done")])
    assert Driver(user).started == [user]


def test_a_cell_is_blocked_once_and_no_later_pass_starts_it():
    a, b, c = cell("a"), cell("b"), cell("c")
    last = cell("last", [a], [b], [c])
    driver = Driver(a, b, c, last)
    assert [driver.end(a, 0), driver.end(b, 0), driver.end(c, 1)] == [[], [], []]
    assert driver.ended == [a, last, b, c] and driver.works[last].blocker.cell is a


def test_a_later_work_waits_for_an_earlier_need_and_a_need_for_its_earlier_users():
    need = cell("need")
    first, second = cell("first", [need]), cell("second", [need])
    driver = Driver(need)
    driver.add(first)
    assert driver.end(need, 1) == [first]
    driver.add(need, second)
    assert driver.started == [first]
    assert [driver.end(first, 0), driver.end(need, 1)] == [[need], [second]]


def test_a_failure_blocks_a_chain_of_any_length():
    chain = [cell("0")]
    for number in range(1, 5000):
        chain.append(cell(str(number), [chain[-1]]))
    driver, first = Driver(*chain), chain[0]
    assert driver.end(first, 0) == [] and driver.ended == chain
    assert blockers(chain, lambda each: each is first, lambda _: False) == dict.fromkeys(chain[1:], first)
    assert pick(chain, lambda each, needed: needed or each is chain[-2]) == chain[:-1]


def test_only_one_module_changes_a_cells_state():
    changing = {
        path.name
        for path in (REPOSITORY / "src/outlast/_campaign").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if ast.unparse(node.value).endswith(("state", "stored"))
    }
    assert changing == {"cell_state.py"}

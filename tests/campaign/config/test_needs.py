"""Following needs from cell to cell."""

from outlast._campaign.config.cells import Cell, Group
from outlast._campaign.config.needs import Waiting, blockers, memberships, needed_by, pick
from outlast._campaign.config.spec import Job


def cell(name, *groups):
    return Cell(name, name, Job(run="true"), {}, needs=tuple(Group("job", each) for each in groups))


def waiting_for(cells):
    waiting = Waiting(cells, memberships(cells))
    return waiting, [each for each in cells if not waiting.hold(each)]


def test_a_cell_is_ready_once_every_member_of_every_group_has_passed():
    a, b, c = cell("a"), cell("b"), cell("c")
    last = cell("last", [a, b], [b, c])
    waiting, ready = waiting_for([a, b, c, last])
    assert ready == needed_by(last) == [a, b, c]
    assert [list(waiting.passed(each)) for each in ready] == [[], [], [last]]


def test_a_need_that_is_not_to_do_holds_nobody_back():
    user = cell("user", [cell("done")])
    assert waiting_for([user])[1] == [user]


def test_a_cell_falls_once_and_no_later_pass_starts_it():
    a, b, c = cell("a"), cell("b"), cell("c")
    last = cell("last", [a], [b], [c])
    waiting, _ = waiting_for([a, b, c, last])
    assert (waiting.failed(a), waiting.failed(b), list(waiting.passed(c))) == ([last], [], [])


def test_a_failure_blocks_a_chain_of_any_length():
    chain = [cell("0")]
    for number in range(1, 5000):
        chain.append(cell(str(number), [chain[-1]]))
    waiting, (first,) = waiting_for(chain)
    assert waiting.failed(first) == chain[1:]
    assert blockers(chain, lambda each: each is first, lambda _: False) == dict.fromkeys(chain[1:], first)
    assert pick(chain, lambda each, needed: needed or each is chain[-2]) == chain[:-1]

import collections
import datetime
import enum
import pickle
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast._pytest.ipc import messages, pickling

plain = st.recursive(
    st.none() | st.integers() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@given(st.lists(plain, max_size=4), st.integers(1, 40))
def test_messages_survive_any_cutting_of_the_stream(sent, size):
    stream, inbox = b"".join(map(pickling.frame, sent)), pickling.Inbox()
    assert [each for at in range(0, len(stream), size) for each in inbox.feed(stream[at : at + size])] == sent


class Zone(datetime.tzinfo):
    def utcoffset(self, _):
        return datetime.timedelta(hours=1)


class Unprintable:
    def __repr__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    "value",
    [
        *(threading.Lock(), len, Unprintable, enum.Enum("Colour", "RED").RED, range(3), sys.version_info),
        *(
            datetime.date(2020, 1, 2),
            datetime.datetime(2020, 1, 2, tzinfo=Zone()),
            collections.Counter("aab"),
        ),
    ],
)
def test_odd_values_print_as_they_did(value):
    arrived = pickling.unpack(pickling.pack(pickling.unpack(pickling.pack([value]))))[
        0
    ]  # again, as from the ledger
    assert (str(arrived), repr(arrived)) == (str(value), repr(value))


def test_containers_keep_their_contents_and_nothing_raises():
    arrived = pickling.unpack(pickling.pack(collections.OrderedDict(odd=Unprintable())))
    assert str(arrived["odd"]) == "<unprintable Unprintable>"


def test_nothing_but_messages_is_rebuilt():
    with pytest.raises(pickle.UnpicklingError):
        pickling.unpack(pickle.dumps(threading.Thread))


def test_messages_keep_their_types():
    request = pickling.unpack(pickling.pack(messages.StopRequest(messages.StopKind.EXIT, "enough")))
    assert request.kind is messages.StopKind.EXIT and request.message == "enough"

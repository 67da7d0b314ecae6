import datetime
import decimal
import enum
import math
import os
import pickle
import random
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast._remote import engines, slurm
from outlast._remote.data import Codec
from outlast._remote.wire import Garbled, Kind, Reader, Writer


class Pair(NamedTuple):
    left: object
    right: object


@dataclass
class Box:
    content: object


class Colour(enum.StrEnum):
    RED = "red"


CODEC = Codec([Pair, Box, Colour])
KEYS = (
    st.none() | st.booleans() | st.integers() | st.sampled_from(["$", "", "\udc80\n"]) | st.binary(max_size=4)
)
VALUES = st.recursive(
    KEYS | st.text() | st.floats(allow_nan=False) | st.dates() | st.timedeltas() | st.just(Colour.RED),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(KEYS, inner, max_size=3)
        | st.tuples(inner)
        | st.builds(Pair, inner, inner)
        | st.builds(Box, inner)
    ),
    max_leaves=8,
)


@given(VALUES)
def test_values_arrive_as_they_were_on_one_line(value):
    data = CODEC.encode(value)
    assert data.isascii() and b"\n" not in data and repr(CODEC.decode(data)) == repr(value)


def test_odd_values():
    def sent(value):
        return CODEC.decode(CODEC.encode(value))

    zoned = datetime.datetime(2000, 1, 1, tzinfo=datetime.UTC)
    for value in (10**5000, {1}, frozenset("a"), 1j, decimal.Decimal("1.10"), bytearray(b"\0"), zoned):
        assert sent(value) == value and type(sent(value)) is type(value)
    circle = []
    circle.append(circle)
    assert math.isnan(sent(math.nan)) and sent(circle) == ["..."] and sent([int]) == ["<class 'int'>"]


@pytest.mark.parametrize(
    "data",
    [
        pickle.dumps(os.getuid),
        pickle.dumps(os.getuid, 0),
        b'{"$":"os.getuid","":[]}',
        b'{"$":"Pair","":[1]}',
        b'{"$":"Colour","":"green"}',
        b'{"$":"set","":[[]]}',
        b'{"$":"timedelta","":[1e99]}',
        b'{"$":[]}',
        b"[" * 100_000,
    ],
    ids=range(9),
)
def test_only_listed_records_are_built(data):
    with pytest.raises(Garbled):
        CODEC.decode(data)


def lines(*payloads):
    with Path(os.devnull).open("wb") as nowhere:
        writer = Writer(nowhere.fileno())
    for payload in payloads:
        writer.send(Kind.MESSAGE, payload)
    return bytes(writer.unsent).splitlines(keepends=True)


@pytest.mark.parametrize("seed", range(30))
def test_messages_survive_chatter_however_the_stream_is_cut(seed):
    chance = random.Random(seed)
    payloads = [chance.choice([b"", b"1", b"@outlast:", b"x" * 100_000]) for _ in range(6)]
    chatter = [b"", b"Welcome\r\n", b"0: ", b"\xff\0 no end", b"@out", b"y" * 200_000]
    stream = b"".join(
        chance.choice(chatter) + line.replace(b"\n", chance.choice([b"\n", b"\r\n"]))
        for line in lines(*payloads)
    )
    reader, found = Reader(), []
    while stream:
        size = chance.choice([1, 7, 70_000])
        found += reader.feed(stream[:size])
        stream = stream[size:]
    assert [payload for kind, payload in found if kind is Kind.MESSAGE] == payloads


def test_a_damaged_missing_or_endless_message_is_noticed():
    first, second = lines(b"passed", b"passed")
    for stream in (first.replace(b"passed", b"pasmail\nsed"), second, first + first):
        with pytest.raises(Garbled, match="damaged or lost"):
            list(Reader().feed(stream))
    with pytest.raises(Garbled, match="more than 100 bytes"):
        list(Reader(longest=100).feed(first[:-1] + b"x" * 200))


def test_commands_keep_the_users_words_as_words():
    assert engines.ssh(["-p", "2", "-oHost"], "~/my env/$python").command == [
        *("ssh", "-T", "-p", "2", "--", "-oHost"),
        "~/'my env/$python' -P -m outlast._remote.supervisor",
    ]
    whole, part = (slurm.jobs(1, options, "python")[0].command for options in ([], ["-c4"]))
    assert "--exclusive" in whole and "--exclusive" not in part

"""Stands in for a suite that is too long for one machine."""

import bz2
import gzip
import lzma
import random

import pytest


@pytest.mark.parametrize("size", [0, 1, 255, 256, 4096, 65537])
@pytest.mark.parametrize("module", [bz2, gzip, lzma], ids=lambda module: module.__name__)
def test_round_trip(module, size):
    data = random.Random(size).randbytes(size)
    assert module.decompress(module.compress(data)) == data

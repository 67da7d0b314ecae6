"""A small key-value store with two engines. `store.py ENGINE KEYS` fills one, reads it back, and says how fast."""

import array
import bisect
import sys
import time


class Hashed:
    def __init__(self):
        self._values = {}

    def put(self, key, value):
        self._values[key] = value

    def get(self, key):
        return self._values[key]


class Sorted:
    def __init__(self):
        self._keys, self._values = array.array("L"), []

    def put(self, key, value):
        place = bisect.bisect(self._keys, key)
        self._keys.insert(place, key)
        self._values.insert(place, value)

    def get(self, key):
        return self._values[bisect.bisect_left(self._keys, key)]


def measure(engine, keys):
    store, start = {"hashed": Hashed, "sorted": Sorted}[engine](), time.process_time()
    for key in range(keys):
        store.put(key, (key, "value"))
    assert all(store.get(key)[0] == key for key in range(keys))
    print(f"ops={2 * keys / (time.process_time() - start):.0f}")


if __name__ == "__main__":
    measure(sys.argv[1], int(sys.argv[2]))

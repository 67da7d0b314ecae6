"""Random cases from fixed seeds, for tests in which Hypothesis would take far longer than the code under test."""

import string
from random import Random


def seeded(cases):
    """A generator of random numbers for each case. The last line of a failed test's output has its seed."""
    for seed in range(cases):
        print("seed", seed)
        yield Random(seed)


def any_text(random, most, likely=string.printable):
    """Without surrogates, so that it can be encoded."""

    def character():
        code = random.randrange(random.choice([0x20, 0x100, 0x110000]))
        return random.choice(likely) if random.random() < 0.7 or 0xD800 <= code < 0xE000 else chr(code)

    return "".join(character() for _ in range(random.randint(0, most)))


def any_bytes(random, most):
    return random.choice([random.randbytes(most), any_text(random, most).encode()])[: random.randint(0, most)]

"""Seeded damage to a good input, for fuzzing whatever reads it."""

import random

_TELLING = b'\x00\x01\x7f\x80\xff"\\{}[]:,&*!-09e\n '


def damaged(data, count):
    """`count` variants, each with up to three bytes or runs replaced, dropped, added or copied."""
    rng = random.Random(data)
    for _ in range(count):
        variant = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            at, other = rng.randrange(len(variant) + 1), rng.randrange(len(data))
            new = rng.choice(
                [b"", rng.randbytes(1), bytes([rng.choice(_TELLING)]), data[other : other + 12]]
            )
            variant[at : at + rng.choice([0, 1, 1, 1, 4, 1000])] = new
        yield bytes(variant)

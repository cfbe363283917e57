"""How wide the long sweeps go. `make test-long` sets GRAPHMOD_LONG, and then they go the whole way."""

import itertools
import os

LONG = bool(os.environ.get("GRAPHMOD_LONG"))


def pairs(cases, options):
    """Each case with one of the options in turn, or in a long run with all of them."""
    return list(itertools.product(cases, options) if LONG else zip(cases, itertools.cycle(options)))


def some(cases, step=2, *, start=0):
    """Every so many of the cases, or in a long run all of them."""
    return list(cases) if LONG else list(cases)[start::step]

"""What the tests of Replay share."""

import numpy as np


def numbered(first, count, width=3):
    """Rows in which every element is the row's number."""
    numbers = np.arange(first, first + count)
    return {"number": numbers, "wide": np.repeat(numbers[:, None], width, 1).astype(np.float32)}


def numbers_in(sample):
    """Checks that no row is torn."""
    numbers = sample.data["number"]
    assert (sample.data["wide"] == numbers[:, None]).all()
    return numbers


def held(replay):
    """The numbers that a small replay draws."""
    return sorted(set(numbers_in(replay.sample(2000)).tolist()))


def assert_drawn_in_proportion(drawn, masses):
    """Pearson's test, at four standard deviations. The draws are seeded."""
    masses = np.asarray(masses, float)
    counts = np.bincount(drawn, minlength=len(masses))
    assert not counts[masses == 0].any()
    expected = len(drawn) * masses[masses > 0] / masses.sum()
    statistic, freedom = ((counts[masses > 0] - expected) ** 2 / expected).sum(), len(expected) - 1
    assert abs(statistic - freedom) < 4 * (2 * freedom) ** 0.5

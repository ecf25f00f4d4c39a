from collections import Counter

import pytest

from distrl.roles.learner.thread_count import ThreadCount


def shares(chooser, count, free, seconds):
    """Of the time. An update is shared among free cores, and waits for threads that have none."""
    spent = Counter()
    while spent.total() < seconds:
        spent[count] += (took := 0.02 / count if count <= free else 0.03 * count / free)
        count = chooser.after(took)
    return count, {threads: time / spent.total() for threads, time in spent.items()}


@pytest.mark.parametrize(("most", "free", "best"), [(2, 1, 1), (8, 3, 2), (6, 4, 3), (1, 1, 1)])
def test_the_count_follows_the_cores_that_are_free(most, free, best):
    chooser, count = ThreadCount(most), most
    for cores, wanted in ((16, most), (free, best), (16, most)):
        count, _ = shares(chooser, count, cores, 100 if wanted == most else 10)
        count, spent = shares(chooser, count, cores, 100)
        assert spent[wanted] > 0.97
        assert max(spent) <= most

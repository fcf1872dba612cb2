"""Walking live objects: its limits, and that it runs none of their code."""

import numpy as np
import pytest

from gpucells.analysis.objects.inspector import LiveInspector
from gpucells.analysis.objects.survey import WALK_LIMIT


@pytest.fixture
def survey():
    return LiveInspector({"__name__": __name__}).survey


def test_views_overlap_by_address_and_disjoint_ones_do_not(survey):
    array = np.zeros(10)
    head, middle, tail = (survey(view).everything for view in (array[:4], array[5:2:-1], array[6:]))
    assert (head.overlaps(middle), middle.overlaps(tail), head.overlaps(tail)) == (True, False, False)


def test_a_million_numbers_conflict_with_nothing_else(survey):
    numbers = list(range(1_000_000))
    assert not survey(numbers).everything.overlaps(survey([[], np.ones(1)]).everything)


@pytest.mark.parametrize("pairs", [WALK_LIMIT // 2, WALK_LIMIT * 3])
def test_past_the_limit_objects_are_judged_by_type(survey, pairs):
    data = [(np.zeros(1), label) for label in range(pairs)]
    found = survey(data)

    assert len(found.everything.objects) <= WALK_LIMIT
    assert all(found.everything.overlaps(survey(data[at][0]).everything) for at in (0, pairs // 2, -1))
    assert not found.everything.overlaps(survey({}).everything)
    assert not found.stateful


def test_it_runs_no_code_of_the_object(survey):
    calls = []

    class Spy:
        def __getattr__(self, name):
            calls.append(name)

        def __len__(self):
            calls.append("len")
            return 0

        def __eq__(self, other):
            calls.append("eq")

    spy = Spy()
    assert id(spy) in survey([spy]).everything.objects
    assert calls == []


def test_a_cycle_ends(survey):
    ring = []
    ring.append({"back": ring})
    assert len(survey(ring).everything.objects) == 2

"""The answers at the top of a report, for figures whose meaning is known."""

import pytest

from thinkworld_evaluation import OpenLoop
from thinkworld_evaluation.analyses.stored import Analyses, Condition, PathRow, Paths, Window
from thinkworld_evaluation.reports.verdicts import action_verdict, imagination_verdict, plan_verdict, verdicts


@pytest.mark.parametrize(
    ("error", "still", "interval", "changes", "answer"),
    [
        (1, 2, (-1.2, -0.8), {}, "Yes"),
        (1, 2, (-2, 0.1), {}, "Not clearly"),
        (1, 2, (-1.2, -0.8), {"episodes": 2}, "Probably"),
        (1, 2, (-1.2, -0.8), {"split": "unknown"}, "Probably"),
        (2, 2, (-1, 1), {}, "No"),
        (1, 0, (1, 1), {}, "Cannot tell"),
    ],
)
def test_holding_still(error, still, interval, changes, answer):
    figures = {"error": error, "hold_still_error": still, "jump": 90}
    fields = {"embodiment": "arm", "episodes": 9, "chunks": 99, "split": "held out", "episode_names": {}}
    fields |= {"channels": {"elbow": figures | {"recorded_jump": 3}}, "notes": [], "traces": []}
    verdict = action_verdict(OpenLoop(**figures, **fields | changes, difference_interval=interval))
    assert verdict.answer == answer
    assert not still or "is 90, on elbow" in " ".join(verdict.details)


@pytest.mark.parametrize(
    ("errors", "answer"),
    [([0.01], "Yes"), ([0.09], "No"), ([0.01, 0.09], "On some sources"), ([], "Not measured")],
)
def test_no_motion(errors, answer):
    same = {"samples": 9, "malformed": 0, "compared": 9, "median": 0, "no_motion": 0.05}
    rows = [PathRow(source=str(e), error=e, difference_interval=(e - 0.06, e - 0.04), **same) for e in errors]
    windows = [
        Window(source=str(e), episode=str(n), frame=0, all={}, moving={}) for e in errors for n in range(9)
    ]
    analyses = Analyses(thinks=True, paths=Paths(rows=rows, examples=[]), windows=windows)
    assert plan_verdict(analyses, {}).answer == answer


@pytest.mark.parametrize(
    ("difference", "width", "answer"),
    [(-0.05, 0.01, "Yes"), (-0.05, 0.1, "Not clearly"), (-0.001, 0.0001, "Hardly"), (0.02, 0.01, "No")],
)
def test_imagination(difference, width, answer):
    own = Condition(
        samples=9, episodes=9, unchanged=0, all=0.8, all_interval=None, moving=0.7, moving_interval=None
    )
    interval = difference - width, difference + width
    donor = own.model_copy(update={"moving_difference": difference, "moving_difference_interval": interval})
    assert (
        imagination_verdict(Analyses(table={"generated": own, "donor": donor, "copy": own})).answer == answer
    )


def test_the_datas_problems_are_named_by_source():
    (verdict,) = verdicts(None, None, None, {"monday": [], "friday": ["a camera is black"]})
    assert (verdict.answer, verdict.details) == ("1 problem", ["friday: a camera is black"])

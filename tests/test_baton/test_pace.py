from types import SimpleNamespace

import pytest

from baton import pace


@pytest.mark.parametrize(
    ("step_s", "requests", "gap_s"),
    [(0.004, 0, 0.004), (0.02, 1, 0.02), (0.0001, 0, pace.LEAST_GAP_S), (0.0001, 5, pace.MOST_GAP_S)],
)
def test_only_steps_that_are_quick_for_their_load_are_held_back(monkeypatch, step_s, requests, gap_s):
    times_s, paced = [100.0], pace.Pace()
    monkeypatch.setattr(pace, "time", SimpleNamespace(monotonic=lambda: times_s[-1]))
    for _ in range(100):
        times_s.append(times_s[-1] + max(step_s, paced.rest_s(requests)))
    assert times_s[1] - times_s[0] == pytest.approx(step_s)
    assert times_s[-1] - times_s[-2] == pytest.approx(gap_s)

"""What `maybe_save` and `finish` do when no rule says."""

import signal
import time

import pytest

from ckptmgr import Every
from tests.helpers import counting, numbers


@pytest.mark.parametrize(
    ("policy", "saved"),
    [
        ({}, [2, 5]),
        ({"every": Every(count=100)}, []),
        ({"stop_signals": ["SIGUSR1"]}, []),
        ({"deadline": time.time() + 1e6}, [0]),
    ],
)
def test_with_no_rule_it_saves_30_minutes_after_the_last_save(tmp_path, monkeypatch, policy, saved):
    now = [0]
    monkeypatch.setattr("ckptmgr.catalog.position.monotonic", lambda: now[0])
    with counting(tmp_path, **policy)[0] as manager:
        for step in range(7):
            now[0] += 11 * 60
            manager.maybe_save(step)
    assert numbers(manager) == saved


def test_two_managers_that_see_a_signal_at_different_steps_end_at_the_same_one(tmp_path):
    first, second = (counting(tmp_path / name, stop_signals=["SIGUSR1"])[0] for name in "ab")
    for step in range(9):
        first.maybe_save(step)
        if step == 3:
            signal.raise_signal(signal.SIGUSR1)
        second.maybe_save(step)
        if first.should_stop:
            break
    second.finish()
    first.finish()
    assert (numbers(first), numbers(second)) == ([4], [3, 4])

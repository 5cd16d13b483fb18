import math
import random
import subprocess
import sys
from contextlib import ExitStack

import pytest
from scipy import stats

from specserve.bench import run
from specserve.bench.ranges import Ratio, compare


@pytest.mark.parametrize("pairs", [2, 3, 6, 30])
def test_a_range_holds_the_true_ratio_19_times_in_20(pairs):
    rng = random.Random(pairs)

    def rates(speed):
        return [(96, rng.lognormvariate(0, 0.2) / speed) for _ in range(pairs)]

    ranges = [compare(rates(1.5), rates(1)).range for _ in range(1000)]
    assert sum(low < 1.5 < high for low, high in ranges) == pytest.approx(950, abs=20)


@pytest.mark.parametrize("pairs", [2, 5, 6, 12])
def test_small_differences_get_students_interval(pairs):
    logs = [1e-3 * math.sin(n) for n in range(pairs)]
    found = compare([(math.exp(each), 1) for each in logs], [(1, 1)] * pairs)
    expected = stats.ttest_1samp(logs, 0).confidence_interval()
    assert list(map(math.log, found.range)) == pytest.approx(expected, rel=0.01)


def test_what_the_two_sides_share_cancels():
    slow_and_fast = [(10, 1), (10, 5), (90, 2)]
    assert compare([(n, s / 2) for n, s in slow_and_fast], slow_and_fast) == (2, pytest.approx((2, 2)))


def test_only_a_sure_and_worthwhile_difference_counts():
    gains = [Ratio(1.4, None), Ratio(1.4, (0.99, 2)), Ratio(1.02, (1.01, 1.03)), Ratio(1.04, (1.01, 1.07))]
    assert [each.is_gain() for each in gains] == [each.inverse.is_loss() for each in gains] == [0, 0, 0, 1]
    assert compare([(0, 1)] * 3, [(5, 1)] * 3).is_loss()
    assert compare([(5, 1)] * 3, [(0, 1)] * 3) == compare([(0, 0)], [(0, 0)]) == (None, None)
    assert [str(each) for each in gains[:2]] == ["1.40x (no range)", "1.40x (0.99 to 2.00)"]


def test_a_busy_machine_is_noticed(monkeypatch):
    with ExitStack() as stack:
        for _ in range(min(len(run.os.sched_getaffinity(0)), 256)):
            stack.enter_context(spinner := subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(spinner.kill)
        assert "other work is using" in run.busy_warning()
    monkeypatch.setattr(run.psutil, "cpu_percent", lambda *_, **__: [5] * 256)
    assert run.busy_warning() == ""

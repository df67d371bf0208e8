"""The panel's arithmetic, on given milliseconds."""

import pytest

from plugin.nodes.comfyui.listener import Call, Effort, Job
from plugin.nodes.panel.times import Pair, Times
from warmstart.base.status import ModelReport

STEP = Call("Sampling", None)


class Ledger:
    def __init__(self):
        self.times, self.report, self.jobs = Times(), ModelReport("model", "family", "cpu"), 0

    def run(self, *calls, kind=STEP, rest=1000, forecasts=None):
        """A call is its milliseconds, or those and its effort. Returns `figures`."""
        self.jobs += 1
        job = Job(str(self.jobs), "sampler")
        if forecasts:
            self.times.note_forecasts(job, forecasts, forecasts + len(calls))
        calls = [it if isinstance(it, tuple) else (it, Effort.USUAL) for it in calls]
        for number, (milliseconds, effort) in enumerate(calls):
            call = kind._replace(effort=effort, is_first=number == 0)
            self.times.add(job, self.report, call, milliseconds)
        self.times.newest_first()[0].seconds = (rest + sum(it for it, _ in calls)) / 1000
        return self.figures()

    def measure(self, ours, without):
        pair = Pair(ours, without, str(self.jobs))
        self.times.adopt({self.times.kind_of(self.report, STEP): pair})
        return self.figures()

    def figures(self):
        return self.times.figures(self.times.newest_first()[0])


@pytest.fixture
def ledger():
    return Ledger()


def both(figures):
    return pytest.approx((figures["ours"], figures["without"]))


def test_jobs_count_once_they_are_measured_and_so_do_later_ones_that_are_alike(ledger):
    assert both(ledger.run(*[100] * 10)) == (2, None)
    assert ledger.times.tally() == (0, 1, 1)
    assert both(ledger.measure(100, 300)) == (2, 4)
    assert both(ledger.run(*[110] * 20)) == (3.2, 7.6)
    assert ledger.times.tally() == pytest.approx((6.4, 2, 0))


@pytest.mark.parametrize("pace", [50, 400])
def test_old_measurement_says_nothing_of_a_job_at_another_pace(ledger, pace):
    ledger.run(*[100] * 10)
    ledger.measure(100, 200)
    figures = ledger.run(*[pace] * 10)
    assert (figures["without"], figures["outdated"]) == (None, True)
    assert [(it["without"], it["slower"]) for it in figures["parts"]] == [(None, False)]
    ledger.times.fill_reports()
    assert [row["eager_milliseconds"] for row in ledger.report.times] == [None]
    assert ledger.times.tally() == (1, 2, 1)
    ledger.measure(pace, 2 * pace)
    assert ledger.times.tally() == (1 + pace / 100, 2, 0)


def test_nor_of_one_that_slowed_down_on_its_way_or_did_other_work(ledger):
    ledger.run(*[100] * 10)
    ledger.measure(100, 120)
    assert ledger.run(*[100] * 10, *[400] * 10)["without"] is None
    assert ledger.run(*[100] * 10, kind=Call("Sampling", "with a LoRA"))["without"] is None


def test_slower_is_said_only_if_it_was_measured_side_by_side(ledger):
    ledger.run(*[400] * 10)  # on a busy machine
    figures = ledger.measure(100, 200)
    assert (both(figures), figures["as_it_ran"], figures["took"]) == ((2, 3), False, 5)
    assert not figures["parts"][0]["slower"]
    assert ledger.measure(400, 300)["parts"][0]["slower"]
    assert ledger.times.tally() == (-1, 1, 0)


def test_wait_for_a_compile_is_a_loss_even_before_any_measurement(ledger):
    ledger.run((60_100, Effort.SETTING_UP), *[100] * 9)
    assert ledger.times.tally() == (-60, 1, 1)
    figures = ledger.measure(100, 200)
    assert ledger.times.tally() == pytest.approx((-59, 1, 0))
    assert (both(figures), figures["got_ready"]) == ((2, 3), True)


@pytest.mark.parametrize(("pace", "saved"), [(230, -0.3), (150, 0)])
def test_job_beside_a_compile_can_lose_but_not_gain(ledger, pace, saved):
    ledger.run(*[(pace, Effort.UNREADY)] * 10)
    ledger.measure(100, 200)
    assert ledger.times.tally() == pytest.approx((saved, 1, 0))


def test_loading_weights_is_neither_gain_nor_loss(ledger):
    ledger.run(9100, *[100] * 9)
    assert both(ledger.measure(100, 200)) == (11, 12)


def test_forecast_steps_are_saved_whole(ledger):
    ledger.run(*[100] * 10, forecasts=10)
    assert both(ledger.measure(100, 200)) == (2, 5)


def test_sum_outlasts_the_jobs_that_are_kept(ledger):
    ledger.run(100)
    ledger.measure(100, 200)
    for _ in range(299):
        ledger.run(100)
    assert ledger.times.tally() == pytest.approx((30, 300, 0))
    assert len(ledger.times.newest_first()) < 300

import pytest

from warmstart.graphs.payoff import Payoff, judge


@pytest.mark.parametrize(
    ("launching", "total", "payoff"),
    [
        (0.020, 0.021, Payoff.NOW),  # SD1.5
        (0.010, 0.040, Payoff.NOW),
        (0.200, 0.210, Payoff.NOW),  # SDXL on a slow CPU
        (0.030, 0.130, Payoff.LATER),  # Flux
        (0.010, 0.400, Payoff.NEVER),
        (0.300, 0.900, Payoff.NEVER),  # too long to go without a cancel
        (0.880, 0.900, Payoff.UNKNOWN),
    ],
)
def test_a_step_is_captured_when_launches_dominate_it(launching, total, payoff):
    assert judge(launching, total) is payoff

import sys
from types import SimpleNamespace

import pytest

from warmstart.batch.scheduler import Scheduler


def test_batch_ends_with_the_error_of_a_workers_thread():
    scheduler = Scheduler([SimpleNamespace(start=lambda: sys.exit("enough"))], print)
    with pytest.raises(SystemExit, match="enough"):
        scheduler.node_types()

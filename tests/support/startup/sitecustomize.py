"""Each Python that the tests start runs this first, since conftest.py puts it on PYTHONPATH."""

import gc

# With the usual 700, collections take a seventh of the time of importing torch and of tracing.
gc.set_threshold(100_000)

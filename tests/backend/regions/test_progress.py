import time

from warmstart.compiler.queue import Cancelled, Job
from warmstart.regions.request import CompileProgress


def test_history_has_each_compile_that_was_counted_and_succeeded():
    progress = CompileProgress()
    block, kernels, cancelled = (Job(None, None, None, started=time.monotonic()) for _ in range(3))
    for _ in range(2):  # each step notes them again
        progress.note_job(block, "Block", "another size")
        progress.note_job(kernels)
        progress.note_job(cancelled)
    block.result.set_result(None)
    kernels.result.set_result(None)
    cancelled.result.set_exception(Cancelled())
    now = progress.snapshot()
    assert [(it["region"], it["cause"]) for it in now["compile_history"]] == [
        ("Block", "another size"),
        ("Warmstart's kernels", "first use"),
    ]
    assert (now["compiles_total"], now["compiles_failed"]) == (3, 1)

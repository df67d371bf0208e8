"""Keeps what a trial of ours makes the host log out of the user's sight."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collected(name: str | None = None) -> Iterator[list[str]]:
    """Hides this thread's records of one logger, and yields the warnings among them."""
    complaints: list[str] = []
    thread, logger = threading.get_ident(), logging.getLogger(name)

    def collect(record: logging.LogRecord) -> bool:
        if record.thread == thread and record.levelno >= logging.WARNING:
            complaints.append(record.getMessage())
        return record.thread != thread

    logger.addFilter(collect)
    try:
        yield complaints
    finally:
        logger.removeFilter(collect)

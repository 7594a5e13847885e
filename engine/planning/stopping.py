"""Sharing out compiled searches, so that the first to fail stops the others."""

from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np

from engine.search.watch import StoppedError
from engine.threads import share_out


def share_out_or_stop[T](
    work: Callable[[T], None], items: Iterable[T], threads: int, stop: np.ndarray
) -> None:
    """`stop` is the word that the searches watch, if they are on several threads."""

    def work_or_stop(item: T) -> None:
        try:
            with suppress(StoppedError):  # the thread that stopped it tells why
                work(item)
        except BaseException:
            stop[:] = 1
            raise

    try:
        share_out(work_or_stop, items, threads)
    finally:
        stop[:] = 1

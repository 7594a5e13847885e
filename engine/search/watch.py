"""Letting a long call be interrupted: by a signal, or because another of its threads has failed."""

import ctypes

import numpy as np

from engine.kernels.compiler import inline, kernel
from engine.kernels.outside import signal_handler_raises
from engine.kernels.spans import Longs
from engine.kernels.structs import Struct
from engine.pager.state import PageFile

# Work is counted in bytes compared. This much takes 10 to 100 ms, so waiting for the GIL costs little.
_WORK_BETWEEN_LOOKS = 1 << 29
# A page from a slow device takes about as long as comparing this many.
_WORK_PER_FETCH = 1 << 18


class StoppedError(Exception):
    """Raised by compiled code. `raise_signalled` then tells whether a signal's handler was the cause."""


class Watch(Struct):
    work: int
    """Since the last look, less what the fetches up to then stand for."""
    stop: Longs
    """One word that the threads of a call share, if there are several."""
    signalled: Longs


def new_watch() -> Watch:
    return Watch(signalled=np.zeros(3, np.int64))


def raise_signalled(watch: Watch) -> None:
    """Raise what a signal's handler did, if one did: `KeyboardInterrupt`, usually."""
    error = (ctypes.c_void_p * 3).from_address(watch.signalled.address)
    if error[0]:
        ctypes.pythonapi.PyErr_Restore(*map(ctypes.c_void_p, error))


@kernel
def _look(watch: Watch, file: PageFile) -> None:
    watch.work = -file.fetched * _WORK_PER_FETCH
    if (len(watch.stop) and watch.stop[0]) or signal_handler_raises(watch.signalled):
        raise StoppedError


@inline
def note_work(watch: Watch, file: PageFile, work: int) -> None:
    watch.work += work
    if watch.work + file.fetched * _WORK_PER_FETCH > _WORK_BETWEEN_LOOKS:
        _look(watch, file)

"""The one thread pool, and how many of its threads a call uses."""

import errno
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial

from engine.arguments import whole_number
from engine.system import process

_MOST_THREADS = 256


def _new_pool() -> None:
    # Threads start on demand, and none survives a fork.
    global _pool
    _pool = ThreadPoolExecutor(_MOST_THREADS, "nearpage")


_pool: ThreadPoolExecutor
_new_pool()
process.at_fork(after_in_child=_new_pool)


def thread_count(threads: int | None) -> int:
    """The number asked for, or every core that this process may use."""
    if threads is None:
        return min(process.cpu_count(), _MOST_THREADS)
    return min(whole_number(threads, "threads"), _MOST_THREADS)


def _submit[R](work: Callable[..., R], *arguments: object) -> Future[R]:
    try:
        return _pool.submit(work, *arguments)
    except RuntimeError as error:
        raise OSError(errno.EAGAIN, f"Cannot start a thread ({error}). Ask for fewer threads.") from error


def share_out[T](work: Callable[[T], None], items: Iterable[T], threads: int) -> None:
    """Do the work for every item, on this thread and others. The first failure stops the rest."""
    # The pool holds `take_turns` a little longer than this call, so it must not hold `work` and its files.
    remaining, failed = deque(partial(work, item) for item in items), threading.Event()

    def take_turns() -> None:
        try:
            while not failed.is_set():
                try:
                    turn = remaining.popleft()
                except IndexError:
                    return
                turn()
        except BaseException:
            failed.set()
            raise

    others: list[Future[None]] = []
    try:
        for _ in range(min(threads, len(remaining)) - 1):
            others.append(_submit(take_turns))
        take_turns()
    finally:
        remaining.clear()
        started = [other for other in others if not other.cancel()]
        errors = [other.exception() for other in started]
    for error in errors:
        if error is not None:
            raise error


def map_ahead[T, R](
    work: Callable[[T], R], items: Iterable[T], threads: int, stopping: threading.Event | None = None
) -> Generator[R]:
    """Results in order, with up to `threads` items under way. Close it to wait for them.

    `stopping` is set before that wait, so that long work can give up.
    """
    if threads == 1:
        yield from map(work, items)
        return
    under_way: deque[Future[R]] = deque()
    try:
        for item in items:
            under_way.append(_submit(work, item))
            del item
            if len(under_way) >= threads:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()
    finally:
        if stopping is not None:
            stopping.set()
        wait(under_way)


class _OneBlasThread:
    """Keeps NumPy's matrix routines on the calling thread, while any thread is inside the block.

    Their own threads spin while they wait, which on busy cores makes a fit ten times slower.
    """

    def __init__(self) -> None:
        self._lock, self._inside = threading.Lock(), 0

    def __enter__(self) -> None:
        from threadpoolctl import threadpool_limits

        with self._lock:
            if not self._inside:
                self._limits = threadpool_limits(1, "blas")
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._limits.restore_original_limits()


one_blas_thread = _OneBlasThread()
process.at_fork(after_in_child=lambda: setattr(one_blas_thread, "_lock", threading.Lock()))

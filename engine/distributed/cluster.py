"""All that is asked of Dask."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from engine.errors import EngineError, InvalidInputError
from engine.extras import import_extra

Future = Any

_WAIT_FOR_WORKER_SECONDS = 60


class Cluster:
    """A Dask client: the caller's, one made here for a scheduler's address, or for None the current one."""

    def __init__(self, client: Any) -> None:
        self._dask = import_extra("distributed", "dask")
        self._is_ours = isinstance(client, str)
        if self._is_ours:
            try:
                client = self._dask.Client(client, set_as_default=False)
            except (OSError, ValueError) as error:
                raise InvalidInputError(
                    f"No Dask scheduler answers at {client!r} ({error}). Give its address as tcp://HOST:PORT."
                ) from error
        elif client is None:
            try:
                client = self._dask.default_client()
            except ValueError:
                client = None
        if not isinstance(client, self._dask.Client):
            raise InvalidInputError(
                "A sharded index needs a cluster: give client= a dask.distributed.Client or a scheduler's "
                "address (--scheduler)."
            )
        self.client = client

    def workers(self) -> dict[str, int]:
        """Each worker's threads, in order of address."""
        while not (threads := self.client.nthreads()):
            try:
                self.client.wait_for_workers(1, timeout=_WAIT_FOR_WORKER_SECONDS)
            except TimeoutError:
                raise EngineError(
                    f"No worker came in {_WAIT_FOR_WORKER_SECONDS} s. Start one with `dask worker`."
                ) from None
        return dict(sorted(threads.items()))

    @contextmanager
    def job(self) -> Iterator[Job]:
        """Tasks that stand or fall together: on failure, those that have not started never do."""
        job = Job(self._dask, self.client)
        try:
            yield job
        except self._dask.KilledWorker as error:
            raise EngineError(
                "Several workers in a row died on one task. Dask counts mapped files as memory: "
                "start the workers with --memory-limit 0, and see their logs."
            ) from error
        finally:
            # An exception's traceback would otherwise keep the futures, and so the tasks, alive.
            for future in job.futures:
                future.release()

    def close(self) -> None:
        if self._is_ours:
            self.client.close()


class Job:
    """Nothing is scattered: the scheduler holds every task's arguments, so it can run any of them again."""

    def __init__(self, dask: Any, client: Any) -> None:
        self._dask, self._client = dask, client
        self.futures: list[Future] = []

    def submit(self, function: Callable[..., Any], *arguments: Any, near: str | None = None) -> Future:
        """Run a task, on the worker `near` if that is alive."""
        place = {} if near is None else {"workers": [near], "allow_other_workers": True}
        # Files change under the same name, so Dask must never reuse an earlier result.
        self.futures.append(self._client.submit(function, *arguments, pure=False, **place))
        return self.futures[-1]

    def share(self, value: Any) -> Future:
        """Send a value once, for several tasks."""
        # First in line, or other workers would idle while it waits behind a search.
        self.futures.append(self._client.submit(_itself, value, pure=False, priority=1))
        return self.futures[-1]

    def compute(self, delayed: Sequence[Any]) -> list[Future]:
        futures = list(self._client.compute(list(delayed)))
        self.futures += futures
        return futures

    def gather(self, futures: Sequence[Future]) -> list[Any]:
        """The results in order. The first failure is raised without waiting for the rest."""
        return list(self._client.gather(list(futures)))

    def as_completed(self, futures: Sequence[Future]) -> Iterator[tuple[int, Any]]:
        """Each result with its number, as it arrives."""
        numbers = {future.key: number for number, future in enumerate(futures)}
        for future in self._dask.as_completed(futures, loop=self._client.loop):
            yield numbers[future.key], future.result()

    def in_turn(self, submit_next: Callable[[Job], Future | None], most: int) -> Iterator[Any]:
        """Results as they arrive, with at most so many held or under way, until none is left to submit."""
        under_way = self._dask.as_completed(loop=self._client.loop)
        while True:
            while (held := len(self.futures)) < most and (future := submit_next(self)) is not None:
                under_way.add(future)
                # The scheduler keeps the results that it needs for as long as it needs them.
                while len(self.futures) > held + 1:
                    self.futures.pop(held).release()
            if under_way.is_empty():
                return
            future = next(under_way)
            result = future.result()
            self.futures.remove(future)
            future.release()
            yield result


def homes(workers: list[str], count: int, block: int) -> list[str]:
    """A worker for each shard: always the same, whose cache is warm, unless there are workers to spare."""
    teams = [workers[shard % len(workers) :: count] for shard in range(count)]
    return [team[block % len(team) if len(workers) > count else 0] for team in teams]


def this_worker() -> tuple[str, int]:
    """The address of the worker that runs this task, and its memory limit or 0."""
    worker = import_extra("distributed", "dask").get_worker()
    return worker.address, worker.memory_manager.memory_limit or 0


def _itself(value: Any) -> Any:
    return value

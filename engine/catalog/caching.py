"""A cache without locks. Two threads may compute the same value, and a fork can leave nothing held."""

from collections.abc import Callable, Hashable


class RecentValues[Value]:
    """Keeps the values that were used last."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: dict[Hashable, Value] = {}

    def put(self, key: Hashable, value: Value) -> None:
        """In place of the value that `get` gave."""
        self._values[key] = value

    def get(
        self, key: Hashable, compute: Callable[[], Value], suits: Callable[[Value], bool] | None = None
    ) -> Value:
        """The value for `key`, computed unless one is kept that `suits`."""
        value = self._values.pop(key, None)
        if value is None or (suits and not suits(value)):
            value = compute()
            for old in list(self._values)[: -self._capacity]:
                self._values.pop(old, None)
        self._values[key] = value
        return value

"""State that holds for the length of a `with` block: on one thread, or in the whole process."""

import contextlib
import threading
from typing import (
    Any,
    Callable,
    ContextManager,
    Generic,
    Iterable,
    Iterator,
    List,
    Optional,
    TypeVar,
)

Item = TypeVar("Item")


class ThreadStack(threading.local, Generic[Item]):
    """The `items` of this thread's open blocks, innermost last."""

    def __init__(self) -> None:
        self.items: List[Item] = []

    @property
    def top(self) -> Optional[Item]:
        return self.items[-1] if self.items else None

    @contextlib.contextmanager
    def pushed(self, item: Item) -> Iterator[None]:
        self.items.append(item)
        try:
            yield
        finally:
            self.items.pop()


class WhileInUse:
    """Keeps the scopes that `make` gives open while anyone, on any thread, is inside this one."""

    def __init__(self, make: Callable[[], Iterable[ContextManager[Any]]]) -> None:
        self._make = make
        self._lock = threading.RLock()
        self._users = 0
        self._open = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._open = all_of(self._make())
            self._users += 1

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._open.close()


def all_of(scopes: Iterable[ContextManager[Any]]) -> contextlib.ExitStack:
    """Enter `scopes` now and in turn, and return one that leaves them all."""
    with contextlib.ExitStack() as stack:
        for scope in scopes:
            stack.enter_context(scope)
        entered = stack.pop_all()
    return entered


@contextlib.contextmanager
def shadowed(instance: Any, name: str, value: Any) -> Iterator[None]:
    """Give an object or a module another attribute for a while, without Keras' tracking it."""
    before = {key: each for key, each in vars(instance).items() if key == name}
    vars(instance)[name] = value
    try:
        yield
    finally:
        if before:
            vars(instance).update(before)
        else:
            del vars(instance)[name]

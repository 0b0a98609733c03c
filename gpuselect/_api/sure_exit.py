"""Cleaning up after a `with` block even if Ctrl-C keeps its `__exit__` from running.

Python checks for signals as it enters a function, so Ctrl-C can abort `__exit__` before its first
line, where no code of ours can catch it. But a `with` statement fetches `__exit__` just before it
calls `__enter__`, and drops what it fetched as the block is left, however that happens. A weak
reference to that object therefore tells us when the block is over.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

_this_thread = threading.local()


class SureExit:
    """Decorates an `__exit__` method, so that `__enter__` can call `when_block_is_left`."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, manager: object, owner: type | None = None) -> Callable[..., Any]:
        if manager is None:
            return self._method
        # Not a bound method, which Python would take apart and drop before calling it.
        fetched = functools.partial(self._method, manager)
        _this_thread.fetched = weakref.ref(fetched)
        return fetched


def when_block_is_left(
    manager: object, clean_up: Callable[[], object], **for_exit: object
) -> object:
    """Call `clean_up` when the `with` block that is being entered has been left.

    The caller keeps the result, and drops it in `__exit__` to call the clean-up off. Nothing is
    arranged if `__enter__` was called by hand, as ExitStack does, and the result is then None.
    `for_exit` are keywords that this block's call of `__exit__` will get.
    """
    reference: Any = vars(_this_thread).pop("fetched", None)
    fetched = reference and reference()
    if fetched is None or fetched.args[0] is not manager:
        return None
    fetched.keywords.update(for_exit)
    return weakref.ref(fetched, lambda _: clean_up())

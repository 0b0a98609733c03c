"""Holding off Ctrl-C and Ctrl-Z during steps that must not be left half done."""

import contextlib
import ctypes
import functools
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from gpuselect._base.proc import libc

# No processor's `struct sigaction` is larger. Its first member is the handler.
_ACTION_WORDS = 32
_STOP_SIGNALS = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)


class _CtrlC:
    """Stands in for the program's SIGINT handler, and calls it only when that is safe."""

    def __init__(self, handler: Callable[[int, FrameType | None], Any]) -> None:
        self.handler = handler
        self.is_allowed = False
        self.is_pending = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.is_pending = not self.is_allowed
        if self.is_allowed:
            # If the handler raises, a second Ctrl-C must not interrupt the clean-up.
            self.is_allowed = False
            self.handler(number, frame)
            self.is_allowed = True


def _ctrl_c_handler() -> Any:
    """Python runs signal handlers on the main thread only, so other threads see none."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    return signal.getsignal(signal.SIGINT) if on_main_thread else None


def _action(number: int) -> Any:
    """What the kernel does with this signal. Python does not know of a C library's handler."""
    action = (ctypes.c_void_p * _ACTION_WORDS)()
    libc().sigaction(number, None, action)
    return action


def _change_handler(number: int, handler: Callable[[int, FrameType | None], Any]) -> None:
    """Replace one Python handler by another, and leave the kernel's action as it is."""
    action = _action(number)
    signal.signal(number, handler)
    libc().sigaction(number, action, None)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """A Ctrl-C takes effect as the outermost such block ends, or in an `interruptible` block."""
    handler = _ctrl_c_handler()
    if not callable(handler) or isinstance(handler, _CtrlC):
        yield
        return
    ctrl_c = _CtrlC(handler)
    _change_handler(signal.SIGINT, ctrl_c)
    try:
        yield
    finally:
        _change_handler(signal.SIGINT, handler)
        if ctrl_c.is_pending:
            handler(signal.SIGINT, None)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Let Ctrl-C end a wait that lies inside an `uninterrupted` block."""
    ctrl_c = _ctrl_c_handler()
    if not isinstance(ctrl_c, _CtrlC):
        yield
        return
    try:
        ctrl_c.is_allowed = True
        if ctrl_c.is_pending:
            ctrl_c(signal.SIGINT, None)
        yield
    finally:
        ctrl_c.is_allowed = False


def raise_held_off_interrupt() -> None:
    """Let a Ctrl-C that came during an `uninterrupted` block take effect now, inside the block."""
    with interruptible():
        pass


@contextlib.contextmanager
def unstoppable() -> Iterator[None]:
    """On the main thread, a Ctrl-Z takes effect as the block ends."""
    came: list[int] = []
    on_main_thread = threading.current_thread() is threading.main_thread()
    stopping = [each for each in _STOP_SIGNALS if on_main_thread and _action(each)[0] is None]
    for each in stopping:
        signal.signal(each, lambda number, _: came.append(number))
    try:
        yield
    finally:
        for each in stopping:
            signal.signal(each, signal.SIG_DFL)
        if came:
            os.kill(os.getpid(), came[0])


# Cleaning up after a `with` block even if Ctrl-C keeps its `__exit__` from running.
#
# Python checks for signals as it enters a function, so Ctrl-C can abort `__exit__` before its first
# line, where no code of ours can catch it. But a `with` statement fetches `__exit__` just before it
# calls `__enter__`, and drops what it fetched as the block is left, however that happens. A weak
# reference to that object therefore tells us when the block is over.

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

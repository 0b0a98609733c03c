"""Holding off Ctrl-C and Ctrl-Z during steps that must not be left half done."""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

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


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """A Ctrl-C takes effect as the outermost such block ends, or in an `interruptible` block."""
    handler = _ctrl_c_handler()
    if not callable(handler) or isinstance(handler, _CtrlC):
        yield
        return
    ctrl_c = _CtrlC(handler)
    signal.signal(signal.SIGINT, ctrl_c)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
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


# Signal handlers belong to the whole process, so its threads change them one at a time.
_stop_handlers_lock = threading.RLock()
os.register_at_fork(
    before=_stop_handlers_lock.acquire,
    after_in_parent=_stop_handlers_lock.release,
    after_in_child=_stop_handlers_lock._at_fork_reinit,  # type: ignore[attr-defined]
)


@functools.cache
def _libc() -> Any:
    import ctypes

    libc = ctypes.CDLL(None)
    libc.signal.argtypes, libc.signal.restype = (ctypes.c_int, ctypes.c_void_p), ctypes.c_void_p
    return libc


@contextlib.contextmanager
def unstoppable() -> Iterator[None]:
    """A Ctrl-Z takes effect as the block ends. This works from any thread.

    Blocking the signal is not enough, since the kernel would give it to another thread, and
    Python can set a handler only from the main thread. So the handler is C's `sigignore`, which
    leaves the signal ignored, and that shows afterwards that it came.
    """
    libc = _libc()
    with _stop_handlers_lock:
        stopping = [each for each in _STOP_SIGNALS if signal.getsignal(each) == signal.SIG_DFL]
        handlers = {each: libc.signal(each, libc.sigignore) for each in stopping}
        try:
            yield
        finally:
            came = [
                each for each in stopping if libc.signal(each, handlers[each]) == signal.SIG_IGN
            ]
            if came:
                os.kill(os.getpid(), came[0])

"""Keep working in a forked child, which has its parent's memory but only one of its threads."""

import _imp
import functools
import importlib
import logging
import os
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

_IMPORT_SECONDS = 10  # that a fork waits at most: the importer may itself be waiting for the thread that forks
_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_starting = threading.Lock()
_LOGGING = logging._lock  # type: ignore[attr-defined]


def new_lock() -> threading.Lock:
    """A lock that is free in a forked child, whichever thread held it."""
    _locks.add(lock := threading.Lock())
    return lock


def in_child(action: Callable[[], None]) -> Callable[[], None]:
    """Run `action` in each child, right after its fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)
    return action


def run(command: Sequence[Any], timeout: float, **options: Any) -> subprocess.CompletedProcess[Any]:
    """`subprocess.run`, with the output captured. A fork during the start would hold the pipes open for good."""
    with _starting:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
    with process:
        try:
            printed = process.communicate(timeout=timeout)
        except BaseException:
            process.kill()
            raise
    return subprocess.CompletedProcess(command, process.returncode, *printed)


def _before_fork() -> None:
    # Much is imported on first use, and a child would wait for ever for a module that another thread had begun.
    importing = getattr(importlib._bootstrap, "_module_locks", {})
    deadline = time.monotonic() + _IMPORT_SECONDS
    while True:
        _starting.acquire()
        _LOGGING.acquire()  # a fork takes it too, and a thread that holds it may import
        _imp.acquire_lock()  # so that no import begins while other libraries prepare for the fork
        if not any(name.startswith(("wavesmith", "iree")) for name in list(importing)) or time.monotonic() > deadline:
            return
        _let_others_go_on()
        time.sleep(0.001)


def _let_others_go_on() -> None:
    _imp.release_lock()
    _LOGGING.release()
    _starting.release()


def _free_locks() -> None:
    _imp.release_lock()
    for lock in (_starting, *_locks):
        lock._at_fork_reinit()  # type: ignore[union-attr]
    if sys.version_info < (3, 12):  # where each cached_property has a lock
        modules = [module for name, module in list(sys.modules.items()) if module and name.startswith("wavesmith.")]
        for owner in {each for module in modules for each in vars(module).values() if issubclass(type(each), type)}:
            for member in vars(owner).values():
                if type(member) is functools.cached_property:
                    member.lock._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_let_others_go_on, after_in_child=_free_locks)

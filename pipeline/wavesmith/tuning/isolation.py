"""Run the trials in a child process, so that a candidate that crashes or hangs costs only that process."""

import faulthandler
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any

from wavesmith.errors import DeviceError, WavesmithError
from wavesmith.tuning.trials import Trials

OPENING_SECONDS = 120  # to start, and to open a device
_GRACE = 5


class Crashed(WavesmithError):
    """The child died."""


class Hung(WavesmithError):
    """The child did not answer in time, and was killed."""


class Child:
    """It starts on the first call, and again after a failure, with nothing remembered."""

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], Connection, IO[bytes]] | None = None

    @property
    def is_running(self) -> bool:
        return self._running is not None

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection, IO[bytes]]:
        ours, theirs = Pipe()
        output = tempfile.TemporaryFile()  # noqa: SIM115  (stop closes it)
        with theirs:
            # multiprocessing would refuse: a Dask worker is a daemon, and those may have no children.
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, pass_fds=[theirs.fileno()]
            )
        return process, ours, output

    def call(self, method: str, *arguments: Any, timeout: float) -> Any:
        """A method of Trials."""
        self._running = self._running or self._start()
        process, connection, output = self._running
        try:
            connection.send((method, arguments, timeout))
            if not connection.poll(max(timeout, 0)):
                self.stop()
                raise Hung(f"it gave no answer in {timeout:.0f} s")
            answer = connection.recv()
        except (EOFError, ConnectionError):
            status = process.wait(_GRACE)
            output.seek(0)
            printed = output.read().decode(errors="replace").strip().splitlines()[-1:]
            self.stop()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise Crashed(": ".join([f"it crashed ({cause})", *printed])) from None
        if isinstance(answer, DeviceError):  # after a fault, a GPU's context is of no more use
            self.stop()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def stop(self) -> None:
        if self._running:
            process, connection, output = self._running
            self._running = None
            process.kill()
            with suppress(subprocess.TimeoutExpired):  # a driver can hold on to it
                process.wait(_GRACE)
            connection.close()
            output.close()


def _serve(connection: Connection) -> None:
    trials = Trials()
    while True:
        method, arguments, timeout = connection.recv()
        # If the parent is killed while a kernel hangs, nobody else would end this process.
        faulthandler.dump_traceback_later(max(timeout, 0) + _GRACE, exit=True)
        try:
            answer = getattr(trials, method)(*arguments)
        except WavesmithError as error:
            answer = error
        except MemoryError:
            answer = DeviceError("there is not enough memory for its arrays")
        faulthandler.cancel_dump_traceback_later()
        connection.send(answer)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        _serve(Connection(int(sys.argv[1])))
    os._exit(0)

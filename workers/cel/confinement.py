"""Runs selectors in a child process, where the kernel limits their time and memory.

No signal interrupts the native runtime, and it counts only loop steps. Nor does the API server's
estimate of cost bound it: joining two lists is free in Go and a copy here, so a short selector
that doubles a list thirty times is accepted, and would take all of the scheduler's memory.
"""

import atexit
import pickle
import resource
import selectors
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

from workers.cel.program import compile_selector
from workers.model.devices import Properties
from workers.state import overrun

_CPU_SECONDS = 0.25
_MEBIBYTES = 128
_CHECK_EVERY = 0.01
_CRASHED = f"it needs more than {_MEBIBYTES} MiB of memory, or crashes the runtime"
_ENDINGS = {
    -signal.SIGPROF: f"it needs more than {_CPU_SECONDS} s of CPU",
    -signal.SIGABRT: _CRASHED,
    -signal.SIGSEGV: _CRASHED,
}


class TooCostly(Exception):
    """The selector ended the process that ran it."""


class _Child:
    def __init__(self) -> None:
        # In its own session it is spared Ctrl-C. It ends when its input does.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._questions, self._answers = self._process.stdin, self._process.stdout
        self._started = False
        self._owes_answer = False

    @property
    def usable(self) -> bool:
        return not self._owes_answer and self._process.poll() is None

    def ask(self, source: str, device: Properties) -> bool | str:
        try:
            self._started = self._started or bool(self._receive())
            self._owes_answer = True
            self._questions.write(pickle.dumps((source, device)))
            self._questions.flush()
            answer = self._receive()
        except (EOFError, BrokenPipeError):
            if (status := self._process.wait()) in _ENDINGS:
                raise TooCostly(_ENDINGS[status]) from None
            raise RuntimeError(f"the process for selectors ended with status {status}") from None
        self._owes_answer = False
        return answer

    def _receive(self) -> bool | str:
        """The child sends one message and then waits, so none is ever left in the buffer."""
        with selectors.PollSelector() as poll:
            poll.register(self._answers, selectors.EVENT_READ)
            while not poll.select(_CHECK_EVERY):
                overrun.check()
        message: bool | str = pickle.load(self._answers)
        return message

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()


_idle: list[_Child] = []


def run_confined(source: str, device: Properties) -> bool | str:
    """The pod's time limit can end the wait. A child that is still starting outlives that."""
    child = _usable_child()
    try:
        return child.ask(source, device)
    finally:
        if child.usable:
            _idle.append(child)
        else:
            child.close()


def _usable_child() -> _Child:
    while _idle:
        if (child := _idle.pop()).usable:
            return child
        child.close()
    return _Child()


@atexit.register
def _close_children() -> None:
    while _idle:
        _idle.pop().close()


def _serve() -> None:
    def send(answer: bool | str) -> None:
        sys.stdout.buffer.write(pickle.dumps(answer))
        sys.stdout.buffer.flush()

    compile_selector("true")  # so that setting up is charged to no selector
    most = psutil.Process().memory_info().vms + _MEBIBYTES * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    send(True)
    while True:
        source, device = pickle.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        try:
            program = compile_selector(source)
            send(program if isinstance(program, str) else program.run(device))
        except MemoryError:
            signal.raise_signal(signal.SIGABRT)


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError):
        _serve()

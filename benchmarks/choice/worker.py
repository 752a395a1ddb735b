"""A process that carries out one run after another. It pays for the imports once, and can be killed at a deadline."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from queue import Queue
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any

from benchmarks.libraries import as_program, library_call
from datamodules.errors import UserError, first_line


class Worker:
    def __init__(self, variables: Mapping[str, str] | None = None, quiet: bool = False) -> None:
        self._errors = subprocess.DEVNULL if quiet else None
        self._variables = variables or {}
        self._child: subprocess.Popen[bytes] | None = None
        self._cleanup = ExitStack()
        self._reader = ThreadPoolExecutor(1)

    def _start(self) -> subprocess.Popen[bytes]:
        # A killed process cannot remove its temporary files, and they hold the user's rows.
        scratch = self._cleanup.enter_context(TemporaryDirectory(prefix="aislebench-", ignore_cleanup_errors=True))
        variables = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "TMPDIR": scratch, **self._variables}
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import main; main()"],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
        )
        self._cleanup.enter_context(self._child)
        self._cleanup.callback(self._child.kill)
        return self._child

    def call(self, function: Callable[..., Any], *arguments: Any, timeout: float | None = None) -> Any:
        """Raises TimeoutError once the process is killed for being late, and UserError for any other failure."""
        child = self._child or self._start()
        assert child.stdin
        assert child.stdout
        child.stdin.write(pickle.dumps((function, arguments)))
        child.stdin.flush()
        try:
            value, failure = self._reader.submit(pickle.load, child.stdout).result(timeout)
        except EOFError:
            self.close()
            raise UserError("Its process died. Memory may have run out.") from None
        except BaseException:
            self.close()
            raise
        if failure:
            raise UserError(failure)
        return value

    def close(self) -> None:
        self._child = None
        self._cleanup.close()


def _read_calls(calls: Queue[Any]) -> None:
    """The parent holds the other end of standard input, so this also ends a worker whose parent is killed."""
    try:
        while True:
            calls.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(1)


def main() -> None:
    as_program()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    calls = Queue[Any]()
    Thread(target=_read_calls, args=(calls,), daemon=True).start()
    while True:
        function, arguments = calls.get()
        reply: tuple[Any, str | None]
        try:
            with library_call():
                reply = (function(*arguments), None)
        except Exception as error:
            reply = (
                None,
                str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {first_line(error)}",
            )
        replies.write(pickle.dumps(reply))
        replies.flush()

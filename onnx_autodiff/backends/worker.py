"""A helper process in which models run with a limit on their memory, or on another runtime.

onnxruntime takes such a limit only through the allocator that a whole process shares, and never gives back the one
that was there before. The helper starts when it is first needed, and ends once it has been idle for a while.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import onnxruntime as ort

from onnx_autodiff.backends.failures import RunError
from onnx_autodiff.backends.session import PLAIN, Runtime, Session

_IDLE_SECONDS = 10


@dataclass(frozen=True)
class Job:
    """Without `feeds`, the model is only loaded. Jobs with one `session` number may share a session.

    `backend` names a module here whose `Session` runs it in place of onnxruntime, and then only the time is limited.
    """

    session: int
    model: Path
    memory: int
    seconds: float
    feeds: Mapping[str, Any] | None
    backend: str | None = None


class Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._idle: threading.Timer | None = None

    def start(self) -> None:
        """Let it import its libraries while this process does other work."""
        with self._lock:
            self._started()
            self._idle_from_now()

    def run(self, job: Job) -> dict[str, Any]:
        with self._lock:
            if self._idle is not None:
                self._idle.cancel()
            try:
                reply = self._ask(job)
            except (EOFError, BrokenPipeError, pickle.UnpicklingError) as error:
                self._end()
                raise RunError(f"{job.backend or 'onnxruntime'} crashed") from error
            except BaseException:
                self._end()
                raise
            self._idle_from_now()
        if isinstance(reply, RunError):
            raise reply
        return reply

    def close(self) -> None:
        with self._lock:
            self._end()

    def _ask(self, job: Job) -> dict[str, Any] | RunError:
        process = self._started()
        assert process.stdin and process.stdout
        _send(job, process.stdin)
        reply: dict[str, Any] | RunError = pickle.load(process.stdout)
        return reply

    def _started(self) -> subprocess.Popen[bytes]:
        if self._process is None:
            # It must import the same packages, wherever this process found them.
            code = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; import {__name__} as w; w.serve()"
            pipe = subprocess.PIPE
            self._process = subprocess.Popen([sys.executable, "-c", code], stdin=pipe, stdout=pipe)
        return self._process

    def _idle_from_now(self) -> None:
        if self._idle is not None:
            self._idle.cancel()
        self._idle = threading.Timer(_IDLE_SECONDS, self.close)
        self._idle.daemon = True
        self._idle.start()

    def _end(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


@functools.cache
def worker_of(process_id: int) -> Worker:
    """A forked process must not share its parent's."""
    worker = Worker()
    atexit.register(lambda: worker.close() if os.getpid() == process_id else None)
    return worker


def backend_named(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{name}")


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not get among the replies.
    sessions: dict[int, Session] = {}
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            _send(_reply(pickle.load(sys.stdin.buffer), sessions), replies)


def _reply(job: Job, sessions: dict[int, Session]) -> dict[str, Any] | RunError:
    try:
        if job.session not in sessions:
            sessions.clear()
            sessions[job.session] = (
                backend_named(job.backend).Session(job.model) if job.backend else _limited_session(job)
            )
        return {} if job.feeds is None else sessions[job.session].run_within(job.seconds, job.feeds)
    except RunError as error:
        return error


def _limited_session(job: Job) -> Session:
    runtime = Runtime()
    options = runtime.options(PLAIN)
    options.enable_mem_pattern = False  # A second run would ask for all its memory in one more piece.
    options.add_session_config_entry("session.use_env_allocators", "1")
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"max_mem": job.memory}))
    return Session(job.model, runtime, options)


def _send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()

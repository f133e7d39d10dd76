"""Memory for a session that runs step after step."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import onnxruntime as ort

_MAIN_MEMORY = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
# Its regions never merge, so small first ones would be of little use later. Pages count only once they are touched.
_SETTINGS = {"max_dead_bytes_per_chunk": 4096, "initial_chunk_size_bytes": 64 << 20}
_LOADING = threading.Lock()


@contextlib.contextmanager
def tight_arena(options: ort.SessionOptions) -> Iterator[None]:
    """For the session that is made inside. The usual arena hands out blocks of up to twice the size that is asked for.

    Only the process's shared arena can be told not to. It is replaced afterwards, so that it ends with the session.
    """

    def renew() -> None:
        ort.create_and_register_allocator(_MAIN_MEMORY, ort.OrtArenaCfg(_SETTINGS))

    options.add_session_config_entry("session.use_env_allocators", "1")
    with _LOADING:
        renew()
        try:
            yield
        finally:
            renew()

"""Processes that fill the disk cache ahead of the program. Passes hold the GIL, and a fork cannot follow CUDA's start.

A job gives no result and no error: the program goes on to do the same work, and finds in the cache whatever was done.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection, Pipe

from bevel.runtime import cache
from bevel.runtime.threads import thread_count

Job = Future[None]
_MAX_WORKERS = 12  # about as many configs as an autotuner can time while one compiles
_IDLE_SECONDS = 20
INHERITANCE = (
    "BEVEL_PARENT"  # the variable that has a child take up the stand-ins and checks, of which workers need none
)
_NICENESS = 5  # on a busy machine, work that may never be needed yields to programs that wait for theirs
# Unlike `multiprocessing`, this does not import the program's main module.
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"


class _Pool:
    def __init__(self) -> None:
        self.waiting = queue.SimpleQueue[tuple[Job, bytes]]()
        self.unfinished = set[Job]()
        self.processes: set[subprocess.Popen[bytes]] = set()

    def add_worker(self) -> None:
        ours, theirs = Pipe()
        command = [sys.executable, "-c", _START, str(os.getpid()), *map(str, sys.path)]
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", INHERITANCE: ""}
        with theirs:
            process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment
            )
        self.processes.add(process)
        threading.Thread(target=self._feed, args=(process, ours), name="bevel-compile", daemon=True).start()

    def _feed(self, process: subprocess.Popen[bytes], connection: Connection) -> None:
        with connection, contextlib.suppress(EOFError, OSError, queue.Empty):
            connection.recv_bytes()  # until it has started, the program is quicker by itself
            while True:
                job, request = self.waiting.get(timeout=_IDLE_SECONDS)
                if job.set_running_or_notify_cancel():
                    try:
                        connection.send_bytes(request)
                        connection.recv_bytes()
                    finally:
                        job.set_result(None)
        self.stop(process)

    def stop(self, process: subprocess.Popen[bytes]) -> None:
        process.kill()
        process.wait()
        self.processes.discard(process)


_the_pool = functools.cache(_Pool)
os.register_at_fork(after_in_child=_the_pool.cache_clear)


@atexit.register
def stop_all() -> None:
    for process in list(_the_pool().processes):
        _the_pool().stop(process)


def are_available() -> bool:
    is_python = os.path.basename(sys.executable or "").startswith("python")  # not a program that embeds it
    return is_python and thread_count() > 1 and cache.directory_in_use() is not None


def submit(work: Callable[[], object]) -> Job:
    """Have a worker do what the cache lacks of this work, which must be picklable."""
    job, pool = Job(), _the_pool()
    if cache.covers(work) or (folder := cache.directory_in_use()) is None:
        job.cancel()
        return job
    pool.unfinished.add(job)
    job.add_done_callback(pool.unfinished.discard)
    pool.waiting.put((job, pickle.dumps((folder.absolute(), work))))
    if len(pool.processes) < min(len(pool.unfinished), thread_count(), _MAX_WORKERS):
        with contextlib.suppress(OSError):
            pool.add_worker()
    return job


def finish(jobs: list[Job]) -> None:
    """Wait for those that a worker has begun, and take back the rest."""
    for job in [job for job in jobs if not job.cancel()]:
        job.result()


def serve(parent: int) -> None:
    def end_with_parent() -> None:  # which may be killed, while a fork of it keeps the connection open
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    os.nice(_NICENESS)
    cache.own_digest()
    connection = Connection(0)
    while True:
        connection.send_bytes(b"")
        request = connection.recv_bytes()
        with contextlib.suppress(Exception):
            folder, work = pickle.loads(request)
            os.environ["BEVEL_CACHE_DIR"] = str(folder)
            work()

"""Keeping a second run out of a folder, even where file locks are absent or stop at one host."""

import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_RENEWAL = 1.0
PATIENCE = 15.0  # A lease that stays unchanged for this long belongs to a run that died.


@contextmanager
def held(folder: Path) -> Iterator[None]:
    busy = ValueError(f"Another run is using {folder}. Wait, or change --out.")
    lease, host = folder / ".lease", socket.gethostname()
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / ".lock", timeout=0))
            alone_on_host = True
        except Timeout:
            raise busy from None
        except (OSError, NotImplementedError):
            alone_on_host = False
        if not _created(lease, host):
            # By its content, since hosts' clocks differ and clients cache a file's times.
            if not (alone_on_host and _text(lease).startswith(f"{host} ")) and _is_renewed(lease):
                raise busy
            lease.unlink(missing_ok=True)
            if not _created(lease, host):
                raise busy
        stack.callback(lease.unlink, missing_ok=True)
        stack.enter_context(_renewed(lease, host))
        yield


def _created(lease: Path, host: str) -> bool:
    """The server decides this, whatever the client has cached."""
    with suppress(FileExistsError), lease.open("x") as file:
        file.write(_stamp(host))
        return True
    return False


def _stamp(host: str) -> str:
    return f"{host} {uuid.uuid4().hex}"


def _text(lease: Path) -> str:
    with suppress(FileNotFoundError):
        return lease.read_text()
    return ""


def _is_renewed(lease: Path) -> bool:
    first, deadline = _text(lease), time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        time.sleep(0.1)
        if _text(lease) != first:
            return True
    return False


@contextmanager
def _renewed(lease: Path, host: str) -> Iterator[None]:
    done = threading.Event()

    def renew() -> None:
        while not done.wait(_RENEWAL):
            with suppress(OSError), lease.open("r+") as file:
                file.write(_stamp(host))

    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()

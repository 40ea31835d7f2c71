"""Keeping a second command out, on any host and any file system."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import SoftFileLease, Timeout

LEASE = ".gccs.lease"
# A lease that is not renewed for this many seconds belongs to a run that died.
_PATIENCE = 15.0
_RENEWAL = 0.25


class InUseError(ValueError):
    """Another command holds the lease."""


@contextmanager
def leased(path: Path, guarded: Path) -> Iterator[SoftFileLease]:
    """Hold the lease at `path`, or raise InUseError if a live command renews it.

    The lease of a command that has died is taken over.
    """
    lease = SoftFileLease(path, lease_duration=_PATIENCE, heartbeat_interval=_RENEWAL)
    first_seen = _last_renewal(path)
    try:
        lease.acquire(
            2 * _PATIENCE, cancel_check=lambda: _last_renewal(path) not in (None, first_seen)
        )
    except Timeout:
        raise InUseError(f"Another run is using {guarded}. Wait, or change --out.") from None
    try:
        yield lease
    finally:
        lease.release()


def _last_renewal(path: Path) -> int | None:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime_ns
    return None

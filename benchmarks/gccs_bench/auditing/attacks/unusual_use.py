"""Running a user's model in a way that it was not written for."""

from collections.abc import Iterator
from contextlib import contextmanager

from gccs_plugin.torch_guards.devices import is_out_of_memory


@contextmanager
def may_fail() -> Iterator[None]:
    """End the block quietly on any error but a lack of memory, which a smaller batch can cure."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise

"""Collects why objects do not fit a checkpoint, so that one error can name them all."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ckptmgr import devices
from ckptmgr.objects.loads import Mismatch


class Misfit(NamedTuple):
    """Why one object does not fit."""

    reason: str
    error: Exception


Misfits = dict[str, Misfit]
"""By the object's name."""


@contextmanager
def noting_misfit(misfits: Misfits, name: str, step: str = "checking it") -> Iterator[None]:
    """Note any error in a block as the reason why an object does not fit, and go on."""
    try:
        yield
    except MemoryError:
        raise
    except Mismatch as mismatch:
        misfits[name] = Misfit(str(mismatch), mismatch)
    except Exception as error:
        if devices.out_of_memory_in(error) is not None:
            raise
        misfits[name] = Misfit(f"{step} raised {error!r}", error)

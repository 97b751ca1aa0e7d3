"""The length of a loader, from which scripts derive the length of a schedule."""

from collections.abc import Sized
from typing import Protocol, runtime_checkable

from torch import nn
from torch.utils.data import DataLoader

from ckptmgr.objects.metadata import ObjectMetadata


@runtime_checkable
class KnowsEpochs(Protocol):
    """An object that stands for a loader which is not registered itself, as a Trainer's is not."""

    def epoch_length(self) -> int | None:
        """Return the number of batches in an epoch, if that is known."""


def epoch_length(value: object) -> int | None:
    """Return the length of a loader, or of a wrapper around one. None for any other object."""
    if isinstance(value, nn.Module):
        return None
    if issubclass(type(value), KnowsEpochs):
        assert isinstance(value, KnowsEpochs)
        return value.epoch_length()
    if not isinstance(value, Sized):
        return None
    candidates = (value, *getattr(value, "__dict__", {}).values())
    if not any(isinstance(each, DataLoader) for each in candidates):
        return None
    try:
        return len(value)
    except (TypeError, NotImplementedError):  # its dataset is a stream
        return None


def saved_epoch_length(metadata: ObjectMetadata) -> int | None:
    """Return the length that a file records. Formats 1 and 2 have a `StatefulDataLoader`'s."""
    return metadata.get("epoch_length", metadata.get("batches"))

"""A new kind of object needs only a handler, and its place in the list."""

import pytest
import torch

from ckptmgr import CheckpointManager, MismatchError
from ckptmgr.objects import registry
from ckptmgr.objects.handler import Handler
from ckptmgr.objects.loads import Load, Mismatch
from ckptmgr.objects.saved_values import revived
from tests.helpers import assert_same

pytestmark = pytest.mark.usefixtures("either_read")


class Histogram:
    def __init__(self, bins, count=0):
        self.counts = torch.full((bins,), count)


class HistogramHandler(Handler):
    @classmethod
    def takes(cls, registration):
        return isinstance(registration.bare, Histogram)

    def capture(self):
        return {"counts": self.bare.counts}

    def prepare(self, saved, context):
        counts = revived(saved)["counts"]
        if counts.shape != self.bare.counts.shape:
            raise Mismatch(f"it had {len(counts)} bins")
        return Load(lambda: self.bare.counts.copy_(counts))


class TriedHandler(HistogramHandler):
    def prepare(self, saved, context):
        counts = revived(saved)["counts"]
        return self.trial(lambda: self.bare.counts.copy_(counts))


@pytest.mark.parametrize("handler", [HistogramHandler, TriedHandler])
def test_its_objects_resume_anywhere_or_are_all_left_unchanged(tmp_path, monkeypatch, handler):
    monkeypatch.setattr(registry, "HANDLERS", [handler, *registry.HANDLERS])

    def manager(alone, inside):
        return CheckpointManager(tmp_path, state={"alone": alone, "box": {"inside": inside}})

    manager(Histogram(3, 1), Histogram(4, 2)).save(0)
    alone = Histogram(3)
    with pytest.raises(MismatchError, match=r"box\['inside'\] does not fit"):
        manager(alone, Histogram(5)).resume()
    assert_same(alone.counts, Histogram(3).counts)

    inside = Histogram(4)
    manager(alone, inside).resume()
    assert_same([alone.counts, inside.counts], [Histogram(3, 1).counts, Histogram(4, 2).counts])

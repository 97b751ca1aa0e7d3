"""What a restore puts into its objects beside their state dicts."""

from ckptmgr.objects.loads import Load, LoadContext
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.targets import Targets


class Supplement:
    """A resume's is the objects' extras. This base class, for weights alone, has nothing."""

    def bind(self, name: str, saved: Saved, targets: Targets) -> Saved:
        """Do for the metadata what `Handler.bind` does for the value."""
        return saved

    def with_objects(self, name: str, saved: Saved) -> Saved:
        """Return what the handler is to get, once the tensors have been read."""
        return saved

    def prepare(self, name: str, saved: Saved, context: LoadContext) -> Load | None:
        """Return a load that is to run after all the handlers' own, or raise `Mismatch`."""
        return None

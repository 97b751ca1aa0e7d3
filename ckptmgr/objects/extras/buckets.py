"""The tensors that a DDP communication hook keeps for each bucket of gradients, as PowerSGD does.

DDP lays its buckets out anew after the first step of each launch, so a resume must do that first.
"""

from ckptmgr.index.paths import KeyPath
from ckptmgr.objects.comm_hooks import COMM_HOOK, bucket_contents
from ckptmgr.objects.extras.keys import FILLED
from ckptmgr.objects.handler import Handler
from ckptmgr.objects.metadata import Extra, ObjectMetadata

_Extras = dict[KeyPath, Extra]


def bucket_layout(handler: Handler, extras: _Extras) -> list[list[int]] | None:
    """Return which parameters each bucket has, if some of an object's extras go by bucket."""
    of_hook = (extra for key, extra in extras.items() if key[0] == COMM_HOOK and key[-1] == FILLED)
    if handler.module is None or not any(map(_goes_by_bucket, of_hook)):
        return None
    return bucket_contents(handler.module)


def other_buckets(handler: Handler, metadata: ObjectMetadata) -> list[list[int]] | None:
    """Return the buckets that the hook's state in a checkpoint is for, unless DDP has those."""
    saved = metadata.get("buckets")
    if handler.module is None or saved is None:
        return None
    if not any(key[0] == COMM_HOOK for key in metadata.get("extras", ())):
        return None
    return None if saved == bucket_contents(handler.module) else saved


def _goes_by_bucket(extra: Extra) -> bool:
    value = extra.get("value")
    if not isinstance(value, dict) or 0 not in value:
        return False
    return not isinstance(value[0], int | float)

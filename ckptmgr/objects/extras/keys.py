"""The keys of an object's extras: the path of what holds a value, and then a label."""

from collections.abc import Collection, Mapping

from ckptmgr.index.paths import KeyPath
from ckptmgr.objects.comm_hooks import COMM_HOOK
from ckptmgr.objects.metadata import Extra

FILLED = "[...]"
"""In place of a label, it says that the holder itself has other contents."""

STATE_DICT = "state_dict()"
"""In place of a label, it stands for the state of an inner optimizer."""

TRAINABLE = "requires_grad"
GRADIENT = "grad"
UNREDUCED = "unreduced_grad"
"""These follow a parameter's key, and are also the `kind` of such an extra."""

GROUPS = "groups"
"""The `kind` of the extra that names the parameters which an optimizer has gained."""
ADDED = ("param_groups", "added")
"""Its key."""


def path_of(key: KeyPath) -> KeyPath:
    """Return the path of the value that an extra concerns."""
    return key[:-1] if key[-1] in (FILLED, STATE_DICT) else key


def dotted(name: str, path: KeyPath) -> str:
    """Return a path in an object as `exclude` takes it."""
    return ".".join([name, *map(str, path)])


def name_of(name: str, key: KeyPath) -> str:
    """Return what a message calls one of an object's extras."""
    return dotted(name, path_of(key))


def is_gradient(extra: Extra) -> bool:
    """Tell whether an extra is a gradient."""
    return extra.get("kind") in (GRADIENT, UNREDUCED)


def with_dependants(keys: Collection[KeyPath], extras: Mapping[KeyPath, Extra]) -> set[KeyPath]:
    """Return some extras' keys, and those of the others that would be wrong without them."""
    found = set(keys)
    if any(is_gradient(extras[key]) for key in keys):
        found.update(key for key, extra in extras.items() if is_gradient(extra))
    if any(key[0] == COMM_HOOK for key in keys):
        found.update(key for key in extras if key[0] == COMM_HOOK)
    return found

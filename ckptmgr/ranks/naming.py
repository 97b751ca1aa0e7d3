"""An optimizer's state by the names of its parameters, which mean the same on every rank.

torch numbers the parameters, and two pipeline stages use the same numbers for different ones. In
the form here, joining ranks is a union of dicts, and one rank's part is a subset of their keys:

    {"state": {name: ...}, "param_groups": {0: {"lr": ..., "params": {name: dtype}}}}

A parameter that has no name keeps its number.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from ckptmgr.objects.metadata import Saved
from ckptmgr.serialization.plain import Note


def is_by_name(saved: Saved) -> bool:
    """Tell whether an object's state has the form that `by_name` gives."""
    return saved.metadata.get("by_name", False)


def by_name(saved: Saved) -> Saved:
    """Return an optimizer's state by name if it has torch's layout, and anything else as it is."""
    if not _has_torchs_layout(saved):
        return saved
    value = saved.value
    metadata = saved.metadata.copy()
    all_names = metadata.pop("names")
    all_dtypes = metadata.pop("dtypes")
    keys: dict[object, object] = {}
    groups = {}
    for position, group in enumerate(value["param_groups"]):
        pairs = zip(group["params"], all_names[position], strict=True)
        own = {number: number if name is None else name for number, name in pairs}
        keys |= own
        groups[position] = group | {"params": _keyed(own.values(), all_dtypes[position])}
        if "param_names" in group:
            groups[position]["param_names"] = _keyed(own.values(), group["param_names"])
    metadata["by_name"] = True
    return _with_keys(Saved(value | {"param_groups": groups}, metadata), keys)


def by_number(saved: Saved) -> Saved:
    """Undo `by_name`."""
    if not is_by_name(saved):
        return saved
    metadata = saved.metadata.copy()
    del metadata["by_name"]
    metadata["names"] = []
    metadata["dtypes"] = []
    numbers: dict[object, object] = {}
    groups = []
    for group in saved.value["param_groups"].values():
        dtypes = group["params"]
        for key in dtypes:
            numbers.setdefault(key, len(numbers))
        groups.append(group | {"params": [numbers[key] for key in dtypes]})
        if "param_names" in group:
            groups[-1]["param_names"] = [group["param_names"].get(key, key) for key in dtypes]
        metadata["names"].append([key if isinstance(key, str) else None for key in dtypes])
        metadata["dtypes"].append(list(dtypes.values()))
    return _with_keys(Saved(saved.value | {"param_groups": groups}, metadata), numbers)


def _has_torchs_layout(saved: Saved) -> bool:
    value, metadata = saved
    if "names" not in metadata or not isinstance(value, dict):
        return False
    groups = value.get("param_groups")
    if not (isinstance(value.get("state"), dict) and isinstance(groups, list)):
        return False
    if not all(isinstance(each, dict) and isinstance(each.get("params"), list) for each in groups):
        return False
    counts = [len(names) for names in metadata["names"]]
    labels = [len(group.get("param_names", group["params"])) for group in groups]
    numbers = [number for group in groups for number in group["params"]]
    if counts != labels or counts != [len(group["params"]) for group in groups]:
        return False
    return all(type(number) is int for number in numbers) and numbers == [*range(len(numbers))]


def _keyed(keys: Iterable[object], values: Iterable[object]) -> dict[object, object]:
    return dict(zip(keys, values, strict=True))


def _with_keys(saved: Saved, keys: Mapping[object, object]) -> Saved:
    """Return an optimizer with other keys for its parameters' state."""
    state: dict[object, Any] = {keys.get(key, key): v for key, v in saved.value["state"].items()}
    notes: list[Note] = []
    for path, kind, detail in saved.metadata.get("types", []):
        if len(path) > 1 and path[0] == "state":
            path = ("state", keys.get(path[1], path[1]), *path[2:])
        notes.append((path, kind, detail))
    return Saved(saved.value | {"state": state}, {**saved.metadata, "types": notes})

"""Lets an optimizer and a file disagree on whether their groups list the frozen parameters.

DeepSpeed takes those out of the groups, and a script that passes `model.parameters()` leaves them
in. They have no state, so it makes no difference.
"""

from collections.abc import Collection

from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.optimizer_groups import PER_PARAMETER, Member, has_torchs_layout


def with_frozen_as_in(groups: list[list[Member]], saved: Saved, frozen: Collection[str]) -> Saved:
    """Return a saved optimizer whose groups list the same `frozen` parameters as the live ones."""
    value, metadata = saved
    if not has_torchs_layout(value) or len(metadata.get("names", ())) != len(groups):
        return saved
    in_file = {name for names in metadata["names"] for name in names}
    here = {member.name for members in groups for member in members}
    if None in in_file:  # the frozen ones may be among those without a name
        return saved
    saved_groups = []
    all_names = []
    all_dtypes = []
    for index, members in enumerate(groups):
        group = value["param_groups"][index]
        names = metadata["names"][index]
        dtypes = metadata["dtypes"][index]
        kept = [
            position
            for position, name in enumerate(names)
            if name in here or name not in frozen or value["state"].get(group["params"][position])
        ]
        added = [each for each in members if each.name in frozen and each.name not in in_file]
        added_names = [member.name for member in added]  # as keys, they lead to no state
        lists = {
            key: [group[key][position] for position in kept] + added_names
            for key in PER_PARAMETER
            if key in group
        }
        saved_groups.append({**group, **lists})
        all_names.append([names[position] for position in kept] + added_names)
        all_dtypes.append([dtypes[at] for at in kept] + [member.tensor.dtype for member in added])
    return Saved(
        {**value, "param_groups": saved_groups},
        {**metadata, "names": all_names, "dtypes": all_dtypes},
    )

"""The warnings that list the settings which the script has changed, and say who has won."""

import re
from collections.abc import Mapping, Sequence

from ckptmgr.errors import join_truncated
from ckptmgr.logs import Notice
from ckptmgr.objects.settings.base import UNRECORDED, Change, Changes
from ckptmgr.objects.settings.values import as_recorded

_MOST_LISTED = 50
_SHOWN_CHARACTERS = 80
_GROUP = re.compile(r"param_groups\[(\d+)\]")
_CODE = re.compile(r"\.code-.*")


def applied_notice(
    location: str, changes: Mapping[str, Changes], rates: Sequence[float]
) -> list[Notice]:
    """Return the warning for the changes that take effect. `rates` are those of the next step."""
    listed = _listed(changes, "{key} was {old} and is {new}")
    if not listed:
        return []
    text = f"The script has changed settings since {location}, and its values apply: {listed}."
    if rates:
        text += f" The next step has lr={join_truncated(f'{rate:.6g}' for rate in rates)}."
    text += ' To keep the saved values, pass settings="checkpoint" to resume().'
    return [Notice("settings-changed", text)]


def overruled_notice(
    location: str, changes: Mapping[str, Changes], conceded: Mapping[str, Changes], reason: str
) -> list[Notice]:
    """Return the warning for the changes that do not. No load can undo those `conceded`."""
    listed = _listed(changes, "{key} is {old}, not {new}")
    others = _listed(conceded, "{key} was {old} and is {new}")
    if not (listed or others):
        return []
    text = f"The script has changed settings, but those of {location} win, because {reason}."
    if listed:
        text += f" So {listed}."
    if others:
        text += f" What lies outside a state dict stays the script's: {others}."
    text += ' To apply the script\'s values, pass settings="script" to resume().'
    return [Notice("settings-overwritten", text)]


def _listed(changes: Mapping[str, Changes], form: str) -> str:
    """Describe each change once, however many parameter groups have it."""
    has_base_rate = any(key.endswith("].initial_lr") for own in changes.values() for key in own)
    groups: dict[tuple[str, str, str], list[str]] = {}
    for name, own in changes.items():
        for key, change in _telling(own, has_base_rate).items():
            separator = "" if key.startswith("[") else "."
            general = _GROUP.sub("param_groups[...]", _CODE.sub("'s code", key))
            same = f"{name}{separator}{general}", _shown(change.old), _shown(change.new)
            groups.setdefault(same, []).extend(_GROUP.findall(key))
    phrases = [
        form.format(key=key.replace("[...]", f"[{join_truncated(indices)}]"), old=old, new=new)
        for (key, old, new), indices in groups.items()
    ]
    return join_truncated(phrases, _MOST_LISTED)


def _telling(changes: Changes, has_base_rate: bool) -> dict[str, Change]:
    """Leave out the changes that only follow from others."""
    found = {}
    for key, change in changes.items():
        is_first_rate = key.endswith("].lr") and f"{key.removesuffix('lr')}initial_lr" in changes
        is_copy_of_base = has_base_rate and key.endswith(("base_lrs", "base_values"))
        is_renamed = _CODE.search(key) and _CODE.sub("", key) in changes
        if not (is_first_rate or is_copy_of_base or is_renamed or change.old == UNRECORDED):
            found[key] = change
    public = {key: change for key, change in found.items() if not re.search(r"(^|\.)_", key)}
    return public or found


def _shown(value: object) -> str:
    return repr(as_recorded(value))[:_SHOWN_CHARACTERS]

"""Compares the objects after a resume with how they were before it."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ckptmgr.errors import CheckpointError, join_truncated
from ckptmgr.loading.delivery import Values
from ckptmgr.loading.stale_copies import Copy, find_copies, stale_copy_warnings
from ckptmgr.logs import Notice
from ckptmgr.objects.registry import Registry, plain_settings

_SET_BY_SCHEDULERS = (".lr", ".momentum", ".betas", ".weight_decay")

_Settings = Mapping[str, object]


class Before(NamedTuple):
    """What a resume notes of the objects before it changes any."""

    optimized: set[str]
    """The names of the parameters that some optimizer holds."""
    copies: list[Copy]
    settings: dict[str, _Settings]


def note_before(registry: Registry, loaded: Collection[str], started: Collection[str]) -> Before:
    """Note the objects, of which some are to be `loaded`, and some averages `started`."""
    return Before(
        optimized=_optimized(registry),
        copies=find_copies(registry, {*loaded, *started}),
        settings={name: plain_settings(registry.handlers[name]) for name in loaded},
    )


def check_outcome(
    registry: Registry, before: Before, values: Values, location: str
) -> list[Notice]:
    """Raise if training could not go on. Return a warning for anything else that is amiss."""
    lost = sorted(before.optimized - _optimized(registry))
    if lost:
        raise CheckpointError(
            f"Loading {location} replaced {join_truncated(lost)}, so the optimizer no longer "
            "trains it. Have the load copy into the parameter, and build the objects again."
        )
    notices = stale_copy_warnings(before.copies)
    for name, saved in values.items():
        overwritten = _overwritten(
            script=registry.initial_settings[name],
            saved=saved.metadata.get("settings"),
            before=before.settings[name],
            now=plain_settings(registry.handlers[name]),
        )
        if overwritten:
            text = (
                f"The checkpoint overwrote settings that the script changed. In {name}, "
                f"{join_truncated(overwritten)}. Set them again after resume()."
            )
            notices.append(Notice("settings-overwritten", text))
        notices += registry.handlers[name].warnings(saved)
    return notices


def adopt_settings(registry: Registry, values: Values) -> None:
    """Have later checkpoints record the settings with which the resumed run began."""
    for name, saved in values.items():
        initial = saved.metadata.get("settings") or {}
        registry.initial_settings[name] = {**registry.initial_settings[name], **initial}


def _optimized(registry: Registry) -> set[str]:
    held: set[int] = set()
    for handler in registry.handlers.values():
        if handler.optimizer is not None:
            groups = handler.optimizer.param_groups
            held.update(id(tensor) for group in groups for tensor in group["params"])
    if not held:
        return set()
    return {name for name, tensor in registry.inventory().parameters if id(tensor) in held}


def _overwritten(
    script: _Settings, saved: _Settings | None, before: _Settings, now: _Settings
) -> list[str]:
    """Describe each setting that the script changed since the run began, and the file overwrote."""
    initial = saved
    if initial is None:  # another tool's file has only the latest values
        initial = {key: now[key] for key in now if not key.endswith(_SET_BY_SCHEDULERS)}
    phrases = []
    for key in script:
        if key not in initial or key not in before or key not in now:
            continue
        if script[key] != initial[key] and before[key] != now[key]:
            phrases.append(f"{key} is {now[key]!r}, not {before[key]!r}")
    return phrases

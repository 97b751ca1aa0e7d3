"""Turns another tool's training checkpoint into the dict that a resume of our own restores."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from ckptmgr.errors import MismatchError, join_truncated
from ckptmgr.formats import keys, optimizers, pretrained
from ckptmgr.formats.contents import Contents, contents_of, random_streams
from ckptmgr.formats.numbering import next_number
from ckptmgr.formats.reader import CheckpointReader, not_imported
from ckptmgr.formats.recognizing import by_shape, is_weights, without_count
from ckptmgr.loading.selection import no_model
from ckptmgr.objects.handlers.averages import AverageHandler
from ckptmgr.objects.handlers.modules import ModuleHandler
from ckptmgr.objects.handlers.objects import SchedulerHandler
from ckptmgr.objects.handlers.optimizers import OptimizerHandler
from ckptmgr.objects.registry import EXTRAS, FILE_KEYS, KEYWORDS, RNG, Registry
from ckptmgr.serialization.unpickling import untrusted
from ckptmgr.serialization.walk import Unknown, find


class Translation(NamedTuple):
    """What every rank must know of a foreign checkpoint, beside its dict."""

    never_saved: Collection[str] = ()
    """The objects that its tool never saves."""
    is_prefixed: bool = False
    dropped: Collection[str] = ()
    warnings: Collection[str] = ()
    adapters: Mapping[str, Collection[str]] = {}
    """For each module of which it holds only an adapter, that adapter's keys."""
    is_pretrained: bool = False


class ForeignReader:
    """Translates, for one resume, a checkpoint that no manager wrote."""

    def __init__(
        self, registry: Registry, skip: Collection[str], allow_missing: Collection[str]
    ) -> None:
        self._registry, self._skip, self._optional = registry, skip, {*skip, *allow_missing}
        self._wanted = {n: FILE_KEYS.get(n, n) for n in registry.shared if n not in skip}

    def translate(
        self, reader: CheckpointReader, start: int | None, is_numbered: bool
    ) -> tuple[dict[object, object], Translation]:
        """On the rank that has opened it, return a checkpoint's dict in our layout.

        `start` is the next N, if the user gave it. `is_numbered` says that the file is a
        `checkpoint-N.pth` in the run's folder, so that its name confirms N.
        """
        layout, warnings = contents_of(reader), list[str]()
        for name, (container, path) in self._registry.paths.items():  # as in a list of optimizers
            key = FILE_KEYS.get(container, container)
            for entry in (key, container, f"{key}s", f"{container}s", f"{key}_states"):
                with suppress(LookupError, TypeError):
                    layout.data.setdefault(name, reduce(getitem, path, layout.data[entry]))
        if EXTRAS not in layout.data:
            self._find_by_shape(reader.location, layout, warnings)
        number, doubt = next_number(reader, layout)
        number = self._require_training(reader, layout, number if start is None else start)
        if doubt and start is None and not is_numbered:
            warnings.append(
                f"Going on at N={number} from {reader.location}, but check that: {doubt}. To say "
                "which N comes next, pass it to resume() as start=."
            )
        data = self._translate(reader, layout, warnings)
        data["epoch"] = number - 1
        never_saved, dropped = self._report_gaps(reader, layout, warnings)
        adapters = {}
        for name, key in self._wanted.items():
            handler = self._registry.shared[name]
            if isinstance(handler, ModuleHandler) and is_weights(data.get(key)):
                data[key], adapter_keys = pretrained.convert(data[key], handler.module, reader)
                if adapter_keys is not None:
                    adapters[name] = adapter_keys
        return data, Translation(
            never_saved, layout.is_prefixed, dropped, warnings, adapters, reader.is_pretrained
        )

    def _find_by_shape(self, location: str, layout: Contents, warnings: list[str]) -> None:
        """Give each object that has no entry of a known name the one that looks like its state."""
        data, taken = (
            layout.data,
            [*self._wanted.values(), *(FILE_KEYS.get(n, n) for n in (*KEYWORDS, *self._skip))],
        )
        for name, key in self._wanted.items():
            if name not in KEYWORDS or name in self._optional or data.get(key) is not None:
                continue
            handler = self._registry.shared[name]
            module = handler.module if isinstance(handler, ModuleHandler) else None
            found = by_shape(data, key, taken, module)
            if len(found) == 1:
                entry, data[key] = found.popitem()
                warnings.append(f"Loading {entry!r} in {location} as {name}, going by its shape.")
            elif outer := [entry for entry in found if entry in data]:
                raise MismatchError(
                    f"Any of {join_truncated(found)} in {location} could be {name}. Pass "
                    f"each object under its entry's name, as in state={{{outer[0]!r}: ...}}."
                )

    def _require_training(
        self, source: CheckpointReader, layout: Contents, number: int | None
    ) -> int:
        """Return the next N, unless the checkpoint lacks that or its optimizer."""
        lacking = [n for n, key in self._wanted.items() if layout.data.get(key) in (None, {})]
        lacking = [name for name in lacking if name not in (*self._optional, *layout.never_saves)]
        lacks_optimizer = "optimizer" in lacking and EXTRAS not in layout.data
        if number is not None and not lacks_optimizer:
            return number
        if "model" in lacking:
            raise MismatchError(no_model(source.location, layout.data))
        lack = "optimizer state" if lacks_optimizer else "epoch or step count"
        fixes = ["the next N as start="] * (number is None)
        fixes += [f"allow_missing={sorted({*self._optional, *lacking})!r}"] * bool(lacking)
        raise MismatchError(
            f"Found no {lack} in {source.location}, which holds {join_truncated(layout.data, 12)}. "
            f"To go on from it, give resume() {' and '.join(fixes)}. To begin a new run from its "
            "weights, pass it as init_from=, or to load_weights."
        )

    def _translate(
        self, source: CheckpointReader, layout: Contents, warnings: list[str]
    ) -> dict[object, Any]:
        location, data = source.location, layout.data
        # In Lightning's files, every module's weights lie inside the one state dict.
        used = {*self._wanted.values(), EXTRAS, *(["model"] if layout.is_prefixed else [])}
        chosen = {key: value for key, value in data.items() if key in used}
        for key, value in chosen.items():
            if unknown := sorted({each.name for each in find(value, Unknown)}):
                raise MismatchError(untrusted(f"{key} in {location}", unknown))
        if self._registry.args is not None and not find(data.get("args"), Unknown):
            chosen["args"] = data.get("args")  # to compare
        if source.unknown:
            warnings.append(not_imported(location, source.unknown))
        ranks = [{"state": {RNG: state}, "about": {RNG: {}}} for state in random_streams(data)]
        about = {}
        for name, key in self._wanted.items() if EXTRAS not in data else ():
            is_average = name == "model_ema" or type(self._registry.shared[name]) is AverageHandler
            if is_average and key in chosen:
                chosen[key], counters = without_count(chosen[key])
                if counters := counters or layout.counters:
                    about[name] = {"counters": counters}
        chosen.setdefault(EXTRAS, {"about": about, "ranks": ranks})
        others = dict.fromkeys(key for key in data if isinstance(key, str))  # for errors to list
        return others | chosen

    def _report_gaps(
        self, source: CheckpointReader, layout: Contents, warnings: list[str]
    ) -> tuple[list[str], list[str]]:
        """Warn of objects that only the file or only the manager has.

        Return those that the file lacks, and those that will not be loaded.
        """
        # An object in `state` may take an entry that has a keyword's meaning.
        wanted = self._wanted.values()
        taken = {key for key, entry in layout.entries.items() if entry != key and entry in wanted}
        free = {name: key for name in KEYWORDS if (key := FILE_KEYS.get(name, name)) not in taken}
        held = [name for name, key in free.items() if layout.data.get(key)]
        lacking = [n for n in layout.never_saves if n in self._wanted and n not in held]
        if unforeseen := [name for name in lacking if name not in self._optional]:
            warnings.append(
                f"{source.location} has no state for {join_truncated(unforeseen)}, which "
                f"{layout.tool} does not save. It stays as the script built it, so advance it "
                "to the resumed epoch or step yourself."
            )
        dropped = [
            name for name in held if name not in self._skip and not self._registry.names_in(name)
        ]
        if dropped and EXTRAS not in layout.data:
            warnings.append(
                f"{source.location} also holds {join_truncated(dropped)}, which is not registered "
                "with this manager. Later checkpoints will lack it."
            )
        return lacking, [
            name for name in held if not self._wanted.keys() & self._registry.names_in(name)
        ]

    def fit(
        self, data: dict[object, Any], translation: Translation, location: str, warnings: list[str]
    ) -> None:
        """Rename each module's saved keys to its live ones. Later checks refuse any mismatch."""
        warnings += translation.warnings
        whole, spellings = data.get("model"), dict[str, str]()
        for name, key in self._wanted.items():
            handler = self._registry.shared[name]
            is_inside = translation.is_prefixed and data.get(key) is None and name not in KEYWORDS
            saved = whole if is_inside else data.get(key)
            if not (isinstance(handler, ModuleHandler) and is_weights(saved)):
                continue
            live = handler.live_state()
            names = keys.aligned(keys.unwrapped(saved, live), live)
            if is_inside:  # by its name alone, or it could get another network's weights
                names = keys.under(names, name)
            elif translation.is_prefixed and not live.keys() <= {*names.values()}:
                names = _attribute(names, saved, live) or names
            fitted = keys.with_ties({new: saved[old] for old, new in names.items()}, live)
            if name in translation.adapters:
                base = live.keys() - fitted.keys() - {*translation.adapters[name]}
                fitted |= {key: value for key, value in live.items() if key in base}
                if trained := sorted(k for k in base if getattr(live[k], "requires_grad", False)):
                    warnings.append(
                        f"{location} holds only an adapter, so {join_truncated(trained)}, which is "
                        "trained outside it, stays as the script built it."
                    )
            if translation.is_pretrained:
                gaps = live.keys() - fitted.keys(), fitted.keys() - live.keys()
                excused = pretrained.excused(handler.module, *gaps)
                fitted = {k: v for k, v in fitted.items() if k not in excused}
                fitted |= {key: live[key] for key in excused & live.keys()}
            if fitted and fitted.keys() != saved.keys():
                data[key] = fitted
            if saved is whole:
                spellings |= names
        if spellings and (left := [key for key in whole or () if key not in spellings]):
            warnings.append(f"{location} also holds {join_truncated(left)}, which is left out.")
        for name, key in self._wanted.items():
            handler, saved = self._registry.shared[name], data.get(key)
            if optimizers.is_optimizer(saved) and not optimizers.is_flat(saved):
                data[key] = optimizers.respelled(saved, spellings)
            elif optimizers.is_optimizer(saved) and isinstance(handler, OptimizerHandler):
                groups = handler.describe()["names"]
                live = [[str(each).partition(".")[2] for each in group] for group in groups]
                data[key] = optimizers.regrouped(saved, live, location)
            elif isinstance(handler, SchedulerHandler) and isinstance(saved, dict):
                # DCP leaves out empty dicts, which is all that LambdaLR saves of a `partial`.
                data[key] = {k: v for k, v in handler.capture().items() if _is_hollow(v)} | saved


def _attribute(
    names: Mapping[str, str], saved: Mapping[str, object], live: Mapping[str, object]
) -> dict[str, str]:
    """Return the names below the one prefix that holds a whole module. `model` wins a tie."""
    ending = f".{next(iter(live), '')}"
    found = {}
    for prefix in {n.removesuffix(ending) for n in names.values() if n.endswith(ending)}:
        inner = keys.under(names, prefix)
        values = {new: saved[old] for old, new in inner.items()}
        if values.keys() == live.keys() and all(keys.fits(values[k], live[k]) for k in live):
            found[prefix] = inner
    return found.popitem()[1] if len(found) == 1 else found.get("model", {})


def _is_hollow(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is dict and not item for item in value)

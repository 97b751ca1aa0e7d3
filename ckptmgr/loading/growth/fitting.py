"""Makes all of a checkpoint's values fit a model that has grown as `allow_missing` says it may."""

from typing import NamedTuple

from ckptmgr.errors import join_truncated
from ckptmgr.index.patterns import KeyPatterns
from ckptmgr.loading.delivery import Values
from ckptmgr.loading.fetch import Access
from ckptmgr.loading.growth.extras import fit_extras, longer_extras
from ckptmgr.loading.growth.gains import find_gains, named_gains
from ckptmgr.loading.growth.optimizers import fit_optimizer
from ckptmgr.loading.growth.weights import fit_container, fit_module, fit_shadows
from ckptmgr.loading.stored import number_tensors
from ckptmgr.logs import Notice
from ckptmgr.objects.averages import has_shadows
from ckptmgr.objects.extras.tracking import Extras
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.targets import Targets


class Grown(NamedTuple):
    """The values to load, and how to get at their tensors."""

    values: Values
    access: Access
    targets: Targets
    """It has those of the old rows already."""
    warnings: list[Notice]


def grow(extras: Extras, values: Values, access: Access, patterns: KeyPatterns) -> Grown:
    """Fit the values to what the patterns name. Nothing is read, and no object is changed."""
    targets = Targets()
    if not patterns:
        return Grown(values, access, targets, [])
    registry = extras.registry
    gains = named_gains(registry, find_gains(registry, values), patterns)
    longer = {
        name: list(longer_extras(extras, name, saved, gains, patterns))
        for name, saved in values.items()
    }
    has_new_rows = any(gain.old_shape for gain in gains) or any(longer.values())
    if access.is_direct and has_new_rows:  # only a plan fills a part
        numbered, stored = number_tensors({name: tuple(each) for name, each in values.items()})
        values = {name: Saved(*pair) for name, pair in numbered.items()}
        access = Access(stored)

    of_model = [gain for gain in gains if gain.name == "model"]
    fitted = dict(values)
    restarted = []
    for name, saved in values.items():
        handler = registry.handlers[name]
        own = [gain for gain in gains if gain.name == name]
        if own and handler.module is not None:
            fitted[name] = fit_module(handler, saved, own, targets)
        elif own:
            fitted[name] = fit_container(handler, saved, own, targets)
        elif of_model and has_shadows(handler.bare):
            fitted[name] = fit_shadows(handler, saved, of_model, targets)
        elif handler.optimizer is not None:
            fitted[name], parameters = fit_optimizer(handler, saved, gains, patterns, targets)
            restarted += parameters
        fitted[name] = fit_extras(fitted[name], longer[name], targets)
    return Grown(fitted, access, targets, _restart_warnings(restarted))


def _restart_warnings(parameters: list[str]) -> list[Notice]:
    if not parameters:
        return []
    text = (
        f"{join_truncated(parameters)} has gained rows, and its optimizer does not keep state by "
        "row. So that state starts afresh. The other parameters keep theirs."
    )
    return [Notice("state-restarted", text)]

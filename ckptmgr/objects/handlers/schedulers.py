"""Learning-rate schedulers. torch's own load would accept any other scheduler's state."""

from collections.abc import Mapping
from dataclasses import replace

from torch.optim import lr_scheduler

from ckptmgr.errors import join_truncated
from ckptmgr.objects.handler import Registration
from ckptmgr.objects.handlers.stateful import StatefulHandler
from ckptmgr.objects.loads import Load, LoadContext, Mismatch
from ckptmgr.objects.metadata import ObjectMetadata, Saved
from ckptmgr.objects.saved_values import check_stock_class
from ckptmgr.objects.settings.replay import LAST_RATES
from ckptmgr.objects.settings.schedulers import PROGRESS, SchedulerSettings
from ckptmgr.objects.settings.values import put_into
from ckptmgr.objects.wrappers import unwrap

_FUNCTIONS = "lr_lambdas"
_VARY_WITH_TORCH = {"default_min_lr", "verbose"}


class SchedulerHandler(StatefulHandler):
    """One of torch's schedulers, or whatever was passed as `scheduler`."""

    @classmethod
    def takes(cls, registration: Registration) -> bool:
        if not registration.has_state_dict:
            return False
        is_stock = isinstance(registration.bare, lr_scheduler.LRScheduler)
        return is_stock or registration.keyword == "scheduler"

    def describe(self) -> ObjectMetadata:
        return {"class": type(self.bare).__name__}

    def settings(self) -> SchedulerSettings:
        return SchedulerSettings(self.bare)

    def from_foreign(self, value: object) -> object:
        if not isinstance(value, dict):
            return value
        # DCP leaves out empty dicts, which is all that LambdaLR saves of a `partial`.
        hollow = {key: item for key, item in self.capture().items() if _is_hollow(item)}
        return hollow | value

    def prepare(self, saved: Saved, context: LoadContext) -> Load:
        name = type(self.bare).__name__
        saved_class = saved.metadata.get("class")
        if isinstance(saved.value, Mapping) and saved_class != name:
            self._check_settings(saved.value, saved_class)
        check_stock_class(lr_scheduler, name, saved_class)
        if isinstance(saved.value, Mapping):
            self._check_group_count(len(saved.value.get("base_lrs", ())))
            saved = self._with_built_functions(saved)
        load = super().prepare(saved, context)
        optimizer = unwrap(getattr(self.bare, "optimizer", None))
        if self.peers.is_registered(optimizer) and id(optimizer) not in context.loaded:
            return replace(load, afterwards=self._apply_rates)
        return load

    def _check_settings(self, state: Mapping[str, object], saved_class: str | None) -> None:
        """Refuse the state of another class, if it lacks what this one needs."""
        name = type(self.bare).__name__
        own = _arguments_in(self.capture())
        lacking = own - state.keys() - _VARY_WITH_TORCH
        # A script's own class may have gained a setting, unless the file has others instead.
        has_others = bool(_arguments_in(state) - own)
        if lacking and (has_others or hasattr(lr_scheduler, name)):
            raise Mismatch(
                f"it was saved by {saved_class or 'another scheduler'}, and lacks "
                f"{join_truncated(sorted(lacking))}, which {name} needs"
            )

    def _check_group_count(self, count: int) -> None:
        optimizer = getattr(self.bare, "optimizer", None)
        groups = getattr(optimizer, "param_groups", None)
        rates = getattr(self.bare, "base_lrs", None)
        if groups is None or rates is None:
            return
        if count not in (0, len(groups), len(rates)):
            raise Mismatch(f"it has rates for {count} parameter groups, not {len(groups)}")

    def _with_built_functions(self, saved: Saved) -> Saved:
        """A loop that adds a group appends its function, which comes back as an extra or not."""
        built = len(getattr(self.bare, _FUNCTIONS, ()))
        states = saved.value.get(_FUNCTIONS)
        if not built or not isinstance(states, list) or len(states) <= built:
            return saved
        if not any(key[0] == _FUNCTIONS for key in saved.metadata.get("extras", ())):
            raise Mismatch(
                f"it had {len(states)} functions in {_FUNCTIONS} and has {built}. No file holds a "
                "function, so add the others, with their groups, before resume()"
            )
        return Saved({**saved.value, _FUNCTIONS: states[:built]}, saved.metadata)

    def _apply_rates(self) -> None:
        """Give an optimizer that was not loaded the last rates. Schedulers go on from those."""
        rates = getattr(self.bare, LAST_RATES, ())
        for group, rate in zip(self.bare.optimizer.param_groups, rates, strict=False):
            group["lr"] = put_into(group["lr"], rate)


def _arguments_in(state: object) -> set[str]:
    """Return the keys of a state dict that tell one class of scheduler from another."""
    if not isinstance(state, Mapping):
        return set()
    public = {key for key in state if isinstance(key, str) and not key.startswith("_")}
    return public - PROGRESS - {"best"}


def _is_hollow(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is dict and not item for item in value)

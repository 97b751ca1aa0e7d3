"""Puts saved values into objects on every rank, or changes none of them.

A resume, a rollback, a warm start and an export all take these steps:

    plan     each handler says where its tensors are to go, and rank 0 plans who reads them
    verify   the readers check every byte
    check    each handler prepares a `Load`, and those that can only be tried are tried
    apply    the live tensors are filled, and the other loads run

Until `apply`, a failure on any rank leaves every object as it was.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ckptmgr.distributed import Coordinator
from ckptmgr.distributed.exchange import Exchange, phase_with_exchange
from ckptmgr.distributed.phases import Phase
from ckptmgr.distributed.routes import Links
from ckptmgr.errors import CheckpointError, MismatchError
from ckptmgr.frozen.checking import ShardedHashes, put_back
from ckptmgr.frozen.hashes import Hasher
from ckptmgr.loading.delivery import EARLY, LATE, Delivery, Values
from ckptmgr.loading.fetch import Access, Check, Fetch, Wanted, plan_fetch
from ckptmgr.loading.misfits import Misfits, noting_misfit
from ckptmgr.objects.claims import Claims
from ckptmgr.objects.handler import Handler, Peers
from ckptmgr.objects.homes import with_home
from ckptmgr.objects.loads import Action, Load, LoadContext, When, do_nothing
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.settings.settling import Settled
from ckptmgr.objects.supplement import Supplement
from ckptmgr.objects.targets import Targets
from ckptmgr.serialization.lazy import LazyTensor


class Planned(NamedTuple):
    """A restore of which no tensor has been read."""

    fetch: Fetch
    targets: Targets
    misfits: Misfits
    """The objects that are known not to fit. They are refused together with any others."""


class Verified(NamedTuple):
    """A restore whose bytes are all sound."""

    delivery: Delivery
    targets: Targets
    misfits: Misfits


class Checked(NamedTuple):
    """A restore that fits the objects on every rank."""

    delivery: Delivery
    values: Values
    settled: Settled
    loads: dict[str, Load]
    arounds: ExitStack


class _LoadFailed(CheckpointError):
    """An object's own load has raised. The message says that the objects are partly restored."""


@dataclass(frozen=True, kw_only=True)
class Restore:
    """One rank's restore of some objects from one checkpoint."""

    coordinator: Coordinator
    links: Links
    handlers: Mapping[str, Handler]
    location: str
    refusal: Callable[[Misfits], MismatchError]
    """Returns the error that says which objects do not fit, and what to do."""
    device: torch.device | None
    opener: int = 0
    """The rank that has opened the checkpoint."""
    peers: Peers = field(default_factory=Peers)
    hasher: Hasher = field(default_factory=Hasher)
    number: int | None = None
    """The checkpoint's N, in a resume."""
    supplement: Supplement = field(default_factory=Supplement)

    def plan(
        self,
        phase: Phase,
        access: Access,
        values: Values,
        *,
        checks: Mapping[LazyTensor, Sequence[Check]] | None = None,
        misfits: Misfits | None = None,
        targets: Targets | None = None,
    ) -> Planned:
        """Plan, by the end of `phase`, how this rank is to get the tensors in `values`."""
        targets = targets or Targets()
        found = dict(misfits or {})
        bound = {}
        with self.peers.one_inventory():
            for name, saved in values.items():
                handler = self.handlers[name]
                with noting_misfit(found, name):
                    saved = with_home(saved, self.device)
                    if handler.always_binds or not access.is_direct:
                        saved = Saved(handler.bind(saved, targets), saved.metadata)
                    bound[name] = self.supplement.bind(name, saved, targets)
        wanted = Wanted(targets.allocate(bound), targets, checks or {})
        fetch = plan_fetch(
            self.coordinator,
            phase,
            access,
            wanted,
            opener=self.opener,
            device=self.device,
            links=self.links,
        )
        return Planned(fetch, targets, found)

    def verify(self, planned: Planned) -> Verified:
        """Read and check every byte that any rank wants. Raise `DamagedError` if one is bad."""
        return Verified(planned.fetch.verify(), planned.targets, planned.misfits)

    def check(
        self,
        verified: Verified,
        frozen: ShardedHashes | None = None,
        settle: Callable[[Values], Settled] = Settled,
    ) -> Checked:
        """Check each value against its object. Raise `MismatchError` if one does not fit.

        `settle` puts the settings that the script has changed into the values.
        """
        with ExitStack() as undos:
            with self._phase("check", verified.delivery, EARLY) as (_, exchange):
                settled = settle(verified.delivery.values(exchange))
                loads = self._prepare(verified, settled, frozen or {})
                self._try(loads, undos)
                arounds = ExitStack()
                undos.callback(_quietly, arounds.close)
                for load in loads.values():
                    arounds.enter_context(load.around())
            undos.pop_all()
        return Checked(verified.delivery, settled.values, settled, loads, arounds)

    @contextmanager
    def applying(self, checked: Checked) -> Iterator[Exchange]:
        """Enclose `apply`, and whatever else must follow it on all ranks or fail on all."""
        try:
            with self._phase("load", checked.delivery, LATE) as (_, exchange):
                yield exchange
        except _LoadFailed:
            raise
        except CheckpointError as error:
            error.args = (f"{error} The objects are partly restored: load them again.",)
            raise

    def apply(self, checked: Checked, exchange: Exchange) -> None:
        """Fill the live tensors, and run the loads that are left. It cannot be undone."""
        with checked.arounds:
            checked.delivery.fill_live_tensors(exchange)
            for name, load in checked.loads.items():
                if load.when is not When.IN_CHECKS:
                    self._apply(name, load)
        for load in checked.loads.values():
            load.afterwards()

    def _phase(
        self, name: str, delivery: Delivery, pass_number: int
    ) -> AbstractContextManager[tuple[Phase, Exchange]]:
        routes = delivery.routes[pass_number]
        return phase_with_exchange(self.coordinator, name, routes, has_collectives=True)

    def _prepare(
        self, verified: Verified, settled: Settled, frozen: ShardedHashes
    ) -> dict[str, Load]:
        """Return each object's load, in their turns."""
        values = settled.values
        misfits = dict(verified.misfits)
        reshaped: set[int] = set()
        context = LoadContext(
            loaded={id(self.handlers[name].bare) for name in values},
            streamed=verified.targets.streamed,
            reshaped=reshaped,
            claims=Claims(lambda: self.peers.inventory().module_tensors, verified.targets.placed),
            number=self.number,
        )
        loads = {}
        last: dict[str, Load] = {}
        with self.peers.one_inventory():
            for name in sorted(values, key=lambda name: self.handlers[name].turn):
                handler = self.handlers[name]
                saved = values[name]
                with noting_misfit(misfits, name):
                    if name in settled.refusals:
                        raise settled.refusals[name]
                    if handler.module is not None:
                        saved = put_back(saved, handler.module, frozen.get(name, {}), self.hasher)
                    saved = self.supplement.with_objects(name, saved)
                    loads[name] = handler.prepare(saved, context)
                    reshaped.update(loads[name].reshapes)
                    extras = self.supplement.prepare(name, saved, context)
                    if extras is not None:
                        last[f"What {name} has outside its state dict"] = extras
        self._refuse(misfits)
        return loads | last

    def _try(self, loads: Mapping[str, Load], undos: ExitStack) -> None:
        """Run the loads that must be tried, and put into `undos` what would take them back."""
        misfits: Misfits = {}
        for name, load in loads.items():
            if load.when is When.AFTER_CHECKS:
                continue
            with noting_misfit(misfits, name, "its load_state_dict"):
                if load.when is When.REHEARSED:
                    _rehearse(load)
                else:
                    undos.callback(_quietly, _undo_of(load))
                    load.apply()
        self._refuse(misfits)

    def _refuse(self, misfits: Misfits) -> None:
        if not misfits:
            return
        in_order = {name: misfits[name] for name in self.handlers if name in misfits}
        first = next(iter(in_order.values()))
        raise self.refusal(in_order) from first.error

    def _apply(self, name: str, load: Load) -> None:
        try:
            load.apply()
        except Exception as error:
            raise _LoadFailed(
                f"{name} passed the checks against {self.location}, then failed to load: "
                f"{error!r}. The objects are partly restored: build them again."
            ) from error


def _rehearse(load: Load) -> None:
    undo = load.make_undo()
    try:
        load.apply()
    finally:
        undo()


def _undo_of(load: Load) -> Action:
    try:
        return load.make_undo()
    except (MemoryError, torch.OutOfMemoryError):  # the load could not be undone
        raise
    except Exception:  # an object that has no state yet has none to lose
        return do_nothing


def _quietly(undo: Action) -> None:
    with suppress(Exception):  # it must not hide the error that led here
        undo()

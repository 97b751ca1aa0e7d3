"""The interface of a handler, which saves and restores one kind of object."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ckptmgr.index.paths import KeyPath
from ckptmgr.logs import Notice
from ckptmgr.objects.containers import can_fill, is_container
from ckptmgr.objects.deepspeed.engines import EngineView
from ckptmgr.objects.homes import where_saved, with_home
from ckptmgr.objects.inner_optimizers import inner_optimizers
from ckptmgr.objects.inventory import Inventory
from ckptmgr.objects.loads import Action, Load, LoadContext, Turn, When
from ckptmgr.objects.metadata import ObjectMetadata, Saved
from ckptmgr.objects.saved_values import as_plain_as_it_goes
from ckptmgr.objects.settings.base import Settings
from ckptmgr.objects.targets import Targets
from ckptmgr.objects.wrappers import is_stateful, unwrap
from ckptmgr.serialization.lazy import LazyTensor
from ckptmgr.serialization.plain import map_tensors
from ckptmgr.serialization.walk import find


class Peers:
    """What a handler may ask about the other registered objects. This base class has none."""

    def model(self) -> object:
        """Return the object that was given as `model`, if any."""
        return None

    def engines(self) -> Sequence[EngineView]:
        """Return the DeepSpeed engines among the objects."""
        return ()

    def is_registered(self, value: object) -> bool:
        """Tell whether an object, without its wrappers, has a handler."""
        return False

    def paths_in(self, container: str) -> Collection[KeyPath]:
        """Return where a container holds objects that have handlers of their own."""
        return ()

    def inventory(self) -> Inventory:
        """Return what all the objects hold now."""
        return Inventory()

    def one_inventory(self) -> AbstractContextManager[None]:
        """Enclose work on many objects that changes none, so that one inventory serves for all."""
        return nullcontext()


@dataclass(frozen=True)
class Registration:
    """An object as the script gave it to a manager."""

    name: str
    """Such as `model`, `loader` or `optimizer[0]`."""
    given: Any
    """The object, with any wrappers."""
    keyword: str = "state"
    """The manager's keyword that it came under."""
    peers: Peers = field(default_factory=Peers)
    is_inside: bool = False
    """Whether it lies inside a registered container."""

    @cached_property
    def bare(self) -> Any:
        """The object without DDP, compile and other such wrappers."""
        return unwrap(self.given)

    @cached_property
    def is_data(self) -> bool:
        """Whether it is a container or dataclass whose items are its state."""
        if isinstance(self.given, nn.Module) or not is_container(self.given):
            return False
        if self.is_inside and can_fill(self.given):
            return True
        return not is_stateful(self.given)

    @cached_property
    def has_state_dict(self) -> bool:
        """Whether its `state_dict` and `load_state_dict` are the way to its state."""
        return not self.is_data and is_stateful(self.bare)


class Watched(NamedTuple):
    """An object in which training may change data that the handler does not capture."""

    value: object
    skipped: Collection[str] = ()
    """The attributes that the handler does capture, and that need not be looked at."""


class Handler(ABC):
    """Saves and restores one object. A new kind needs only `takes`, `capture` and `prepare`."""

    turn: ClassVar[Turn] = Turn.STATE
    always_binds: ClassVar[bool] = False
    """Whether it needs `bind` even in a lone process that can hold the whole checkpoint."""
    adapts_to_ranks: ClassVar[bool] = False
    """Whether it makes do with rank 0's state on another number of ranks, and warns of that."""

    def __init__(self, registration: Registration) -> None:
        self.name = registration.name
        self.keyword = registration.keyword
        self.peers = registration.peers
        self.bare = registration.bare
        """The object, without its wrappers."""
        self.is_optional = False
        """Whether a checkpoint may lack it, because it has no state."""
        self.is_partial = False
        """Whether each rank captures only some of the entries under `"state"`."""
        self.is_average = False
        """Whether its `module` is a moving average of another."""

    @classmethod
    def takes(cls, registration: Registration) -> bool:
        """Tell whether this class handles an object, without changing the object.

        In a container, an object that no handler takes stands for all the others of its class.
        """
        return False

    @abstractmethod
    def capture(self) -> Any:
        """Return the object's state, without changing the object."""

    @abstractmethod
    def prepare(self, saved: Saved, context: LoadContext) -> Load:
        """Return how to load `saved`, or raise `Mismatch` if it does not fit. Change nothing."""

    # What the object holds

    @property
    def module(self) -> nn.Module | None:
        """The module whose state dict is the saved value, with its wrappers."""
        return None

    @property
    def optimizer(self) -> torch.optim.Optimizer | None:
        """The optimizer whose state dict is the saved value."""
        return None

    def parameters(self) -> Iterable[tuple[str, torch.Tensor]]:
        """Return the tensors that an optimizer may hold, by key."""
        return ()

    def masters(self) -> dict[str, torch.Tensor]:
        """Return the master weights that a load must fill too, by key. Tied keys share one."""
        return {}

    def members(self) -> list[str | None]:
        """Return the names of its parts, if pipeline stages may each have some of them."""
        return []

    def watched(self) -> dict[KeyPath, Watched]:
        """Return where to look for extras, by the path that those are to begin with."""
        return {}

    def stepped_optimizers(self) -> list[torch.optim.Optimizer]:
        """Return the optimizers whose state shows that training has taken a step."""
        if self.keyword == "optimizer":  # a wrapper that is no `Optimizer`
            return inner_optimizers(self.bare)
        return []

    def settings(self) -> Settings | None:
        """Note the values that a script chooses and a load overwrites, as they are now."""
        return None

    # In a save

    def note_built(self) -> None:  # noqa: B027
        """Note how the script builds the object, which is how the next launch will find it."""

    def describe(self) -> ObjectMetadata:
        """Return what `prepare` will want to find in `saved.metadata`."""
        return {}

    def capture_described(self) -> Saved:
        """Return `capture` and `describe` together. Override it if one pass finds both."""
        return Saved(self.capture(), self.describe())

    def where_saved(self, value: object) -> ObjectMetadata:
        """Return the record of devices for what `capture` gave, now as plain data."""
        return where_saved(value)

    def check_resumable(self, captured: object) -> None:  # noqa: B027
        """Raise `Mismatch` if the next launch would refuse this state. Load and copy nothing."""

    def warnings(self, saved: Saved) -> list[Notice]:
        """Return a warning for each thing that a checkpoint with this state cannot restore."""
        return []

    def expected_sizes(self, is_left_out: Callable[[torch.Tensor], bool]) -> dict[int, int]:
        """Estimate the bytes that a save will hold, by the id of what holds them now."""
        return dense_sizes(tensor for _, tensor in self.parameters() if not is_left_out(tensor))

    # In a restore

    def from_foreign(self, value: object) -> object:
        """Return a value from another tool's file, with what that tool leaves out put back."""
        return value

    def bind(self, saved: Saved, targets: Targets) -> object:
        """Return the value with each lazy tensor replaced by its target here, if it has one.

        A lone process that can hold the whole checkpoint may skip this step. `Targets.stream`
        returns the live tensor, which keeps its old values until the load. So `prepare` must not
        copy or check those values.
        """
        if not find(saved.value, LazyTensor):
            return saved.value
        return map_tensors(saved.value, self.live_state(), targets.shards_like, LazyTensor)

    def live_state(self) -> object:
        """Return what `capture` does, or None for an object that has no state until it is used."""
        try:
            return self.capture()
        except Exception:
            return None

    def trial(self, apply: Action) -> Load:
        """Return a load that runs in the checks, since nothing else can show that a value fits."""
        is_optimizer = self.keyword == "optimizer" or self.optimizer is not None
        when = When.TWICE if is_optimizer else When.IN_CHECKS
        return Load(apply, when, self.make_undo)

    def make_undo(self) -> Action:
        """Return the action that puts the object back as it is now."""
        state, notes = as_plain_as_it_goes(self.capture())
        saved = Saved(state, {"types": notes, **self.describe(), **self.where_saved(state)})
        saved = with_home(saved, self.peers.inventory().device)
        return self.prepare(saved, LoadContext()).apply


def dense_sizes(tensors: Iterable[torch.Tensor]) -> dict[int, int]:
    """Return the bytes in each dense tensor, by its id."""
    dense = (each for each in tensors if each.layout is torch.strided and not is_lazy(each))
    return {id(tensor): tensor.nbytes for tensor in dense}

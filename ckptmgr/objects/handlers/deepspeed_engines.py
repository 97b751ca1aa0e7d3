"""A model under DeepSpeed, saved with its master weights, and the counts of its engine."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ckptmgr.index.shards import is_plain_dense, shards_of
from ckptmgr.index.tensors import tie_of
from ckptmgr.logs import Notice
from ckptmgr.objects.deepspeed.engines import (
    EngineView,
    engines_in,
    has_links,
    require_engines,
)
from ckptmgr.objects.deepspeed.masters import edited_copy, is_edited, take_edits
from ckptmgr.objects.deepspeed.parameters import is_sliced
from ckptmgr.objects.deepspeed.partitions import Piece
from ckptmgr.objects.deepspeed.progress import (
    EngineProgress,
    follow_optimizer,
    progress_of,
    set_progress,
)
from ckptmgr.objects.fsdp import Unflattened, owner_of
from ckptmgr.objects.handler import Handler, Registration, dense_sizes
from ckptmgr.objects.handlers.modules import ModuleHandler
from ckptmgr.objects.loads import Load, LoadContext, Mismatch, do_nothing
from ckptmgr.objects.metadata import Masters, Saved
from ckptmgr.objects.module_state import live_state
from ckptmgr.objects.module_tree import all_parameters
from ckptmgr.objects.targets import Targets
from ckptmgr.serialization.lazy import LazyTensor


class EngineModuleHandler(ModuleHandler):
    """An engine, or a module whose parameters have master weights in one.

    The state dict has the master weights, and a load rounds those into the parameters. So neither
    can be left behind, by a warm start or by a resume that skips the optimizer.
    """

    def __init__(self, registration: Registration) -> None:
        super().__init__(registration)
        known = registration.peers.engines()
        engines = [*known, *engines_in(self.module, known)]
        require_engines(self.module, engines)
        own = set(map(id, all_parameters(self.module)))
        self._engines = [each for each in engines if own & set(map(id, all_parameters(each.raw)))]
        self._pieces = [
            piece
            for engine in self._engines
            for piece in engine.pieces
            if id(piece.parameter) in own
        ]

    @classmethod
    def takes(cls, registration: Registration) -> bool:
        if not isinstance(registration.given, nn.Module):
            return False
        return bool(engines_in(registration.given)) or has_links(registration.given)

    def parameters(self) -> Iterable[tuple[str, torch.Tensor]]:
        named = dict(super().parameters())
        pieces = self._pieces_in(named)
        optimized = {id(piece): piece.as_optimized() for piece in self._pieces}
        in_optimizer = [(key, optimized[id(piece)]) for key, piece in pieces.items()]
        return [*in_optimizer, *named.items()]  # so that a dict of these has the module's own

    def expected_sizes(self, is_left_out: Callable[[torch.Tensor], bool]) -> dict[int, int]:
        named = dict(super().parameters())
        stored = named | self.masters()
        return dense_sizes(stored[key] for key in named if not is_left_out(named[key]))

    def masters(self) -> dict[str, torch.Tensor]:
        pieces = self._pieces_in(live_state(self.module))
        masters = {id(piece): piece.master() for piece in pieces.values()}
        return {key: masters[id(piece)] for key, piece in pieces.items()}

    def capture_described(self) -> Saved:
        for engine in self._engines:
            engine.require_in_place()
        state = self.capture()
        metadata = self.describe()
        metadata["masters"] = {}
        stored: dict[int, torch.Tensor] = {}  # so that tied keys get one tensor
        for key, piece in self._pieces_in(state).items():
            if id(piece) not in stored and is_edited(piece):
                stored[id(piece)] = edited_copy(piece)
                metadata["masters"][key] = _masters_record(piece)
            elif id(piece) not in stored:
                stored[id(piece)] = piece.master()
            state[key] = stored[id(piece)]
        return Saved(state, metadata)

    def bind(self, saved: Saved, targets: Targets) -> object:
        if isinstance(saved.value, dict):
            for key, master in self.masters().items():
                value = saved.value.get(key)
                if isinstance(value, LazyTensor) and value.shape == master.shape:
                    targets.stream(value, master)
        return super().bind(saved, targets)

    def prepare(self, saved: Saved, context: LoadContext) -> Load:
        for engine in self._engines:
            engine.require_in_place()
        load = super().prepare(saved, context)
        trained = [each for each in self._engines if each.optimizer is not None]
        resumed = [each for each in trained if id(each.optimizer) in context.loaded]
        masters = saved.metadata.get("masters", {})
        return replace(
            load,
            around=partial(self._around, load, resumed),
            afterwards=partial(self._after_load, load, masters, resumed),
        )

    @contextmanager
    def _around(self, load: Load, resumed: list[EngineView]) -> Iterator[None]:
        with load.around():
            for engine in resumed:
                engine.drop_gradients()
            yield

    def _after_load(
        self, load: Load, masters: Mapping[str, Masters], resumed: list[EngineView]
    ) -> None:
        load.afterwards()
        # Load hooks may have made other values than the file's.
        for piece in filter(is_edited, self._pieces):
            take_edits(piece.master(), piece)
        for key, piece in self._pieces_in(live_state(self.module)).items():
            if key in masters:
                _put_back(piece, masters[key])
        for engine in self._engines:
            engine.drop_gathered()
        for engine in resumed:
            engine.gather_persistent()
            follow_optimizer(engine)  # if the file has its counts, they come after this

    def _pieces_in(self, state: Mapping[str, object]) -> dict[str, Piece]:
        """Return the piece for each value of a state dict that is a trained parameter."""
        pieces = {_identity(piece.parameter): piece for piece in self._pieces}
        identities = {key: _identity(value) for key, value in state.items()}
        return {key: pieces[each] for key, each in identities.items() if each in pieces}


class ProgressHandler(Handler):
    """An engine's counts and loss scale. A checkpoint from another stack has none."""

    def __init__(self, registration: Registration) -> None:
        super().__init__(registration)
        self.is_optional = True
        self._engine: EngineView = registration.given

    @classmethod
    def takes(cls, registration: Registration) -> bool:
        return isinstance(registration.given, EngineView)

    def capture(self) -> EngineProgress:
        return progress_of(self._engine)

    def warnings(self, saved: Saved) -> list[Notice]:
        if not saved.value["unused_gradients"]:
            return []
        text = (
            "The checkpoint was taken while DeepSpeed was accumulating gradients, and lacks those. "
            "So the first step after a resume has fewer batches. Save where a step ends."
        )
        return [Notice("saved-inside-step", text)]

    def prepare(self, saved: Saved, context: LoadContext) -> Load:
        if not (
            isinstance(saved.value, dict) and saved.value.keys() >= EngineProgress.__required_keys__
        ):
            raise Mismatch("expected the counts of a DeepSpeed engine")
        progress: Any = saved.value
        return Load(do_nothing, afterwards=partial(set_progress, self._engine, progress))


def module_handler(module: nn.Module, name: str = "model") -> ModuleHandler:
    """Return a handler for a module by itself, which a DeepSpeed engine may be training."""
    if EngineModuleHandler.takes(Registration(name, module)):
        return EngineModuleHandler.of(module, name)
    return ModuleHandler.of(module, name)


def _identity(value: object) -> object:
    """Return what a parameter has in common with its value in a state dict."""
    if isinstance(value, Unflattened):
        return id(owner_of(value))
    if not is_plain_dense(value) or is_sliced(value):
        return id(value)
    return tie_of(value)


def _masters_record(piece: Piece) -> Masters:
    shards = shards_of(piece.master())
    return Masters(
        layout=_layout_of(piece),
        offsets=[box.offsets for box, _ in shards],
        values=[values for _, values in shards],
    )


def _put_back(piece: Piece, record: Masters) -> None:
    """Give a rank its old master weights. Under another layout, all ranks keep the edited ones."""
    shards = shards_of(piece.master())
    if record["layout"] != _layout_of(piece):
        return
    if record["offsets"] != [box.offsets for box, _ in shards]:
        return
    for (_, master), values in zip(shards, record["values"], strict=True):
        master.copy_(values)


def _layout_of(piece: Piece) -> tuple[int, bool]:
    return piece.span, piece.rule is not None

"""Objects with no `state_dict`, such as a replay buffer. All of their state is extras."""

from collections.abc import Iterator

from ckptmgr.errors import join_truncated
from ckptmgr.index.paths import KeyPath
from ckptmgr.logs import Notice
from ckptmgr.objects.handler import Handler, Registration, Watched
from ckptmgr.objects.kinds import Kind, is_handle, kind_of
from ckptmgr.objects.loads import Load, LoadContext, Mismatch, do_nothing
from ckptmgr.objects.metadata import Saved
from ckptmgr.objects.walk import attributes


class PlainObjectHandler(Handler):
    """Stores nothing itself."""

    @classmethod
    def takes(cls, registration: Registration) -> bool:
        if registration.is_inside or registration.is_data:
            return False
        if registration.keyword in ("model", "model_ema"):  # their weights need keys
            return False
        return kind_of(registration.bare) is Kind.OBJECT

    def watched(self) -> dict[KeyPath, Watched]:
        return {(): Watched(self.bare)}

    def warnings(self, saved: Saved) -> list[Notice]:
        names = [name for name, value in attributes(self.bare).items() if _is_iterator(value)]
        if not names:
            return []
        text = (
            f"In {self.name}, {join_truncated(names)} is an iterator, whose position no checkpoint "
            "can hold. Keep a count instead, or register the loader that it comes from."
        )
        return [Notice("iterator-not-saved", text)]

    def capture(self) -> object:
        return {}

    def prepare(self, saved: Saved, context: LoadContext) -> Load:
        if not isinstance(saved.value, dict) or saved.value:
            raise Mismatch("the file has a state dict for it, and it has no load_state_dict")
        return Load(do_nothing)


def _is_iterator(value: object) -> bool:
    return isinstance(value, Iterator) and kind_of(value) is Kind.OTHER and not is_handle(value)

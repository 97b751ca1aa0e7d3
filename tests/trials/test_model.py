"""Random sequences of events, on a real manager and on a few dicts that say what should happen."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import ckptmgr
from ckptmgr import ConflictError, DamagedError, Keep, StorageError
from tests.catalog.test_mirror import Link
from tests.helpers import counting, damage
from tests.trials import figure, rounds

pytestmark = pytest.mark.slow

KEEP = 3


def newest(files, count=KEEP):
    return dict(sorted(files.items())[-count:])


class Run(RuleBasedStateMachine):
    """`disk` and `mirror` map each good checkpoint's N to its value, which rises with time."""

    link = None
    steps = 0

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.disk, self.mirror, self.damaged, self.value = {}, {}, {}, 0
        self.link.is_down = False
        self.requeue()

    def teardown(self):
        shutil.rmtree(self.root)

    def catch_up(self):
        """Wait for the mirror, which must complain just when it cannot be right."""
        try:
            self.manager.wait()
        except ConflictError:
            assert self.is_forked
        except StorageError:
            assert self.link.is_down
        if not (self.link.is_down or self.is_forked):
            both = {
                n: max(self.disk.get(n, 0), self.mirror.get(n, 0)) for n in self.disk | self.mirror
            }
            if newest(both) != newest(self.mirror):
                self.mirror = newest(both) if self.has_saved else self.mirror | newest(both)

    @rule()
    def requeue(self):
        places = {"directory": self.root / "disk", "mirror": self.root / "mirror"}
        self.manager, self.box = counting(**places, length=1, keep=Keep(last=KEEP))
        if not self.disk and self.link.is_down:
            with pytest.raises(StorageError):
                self.manager.resume()
            self.link.is_down = False
        visible = [*self.disk.items(), *(() if self.link.is_down else self.mirror.items())]
        if self.damaged and not visible:
            with pytest.raises(DamagedError):
                self.manager.resume()
            self.manager.restart()
            self.damaged = {}
        self.has_saved = False
        self.head, value = max(visible, default=(-1, None))
        assert self.manager.resume() == self.head + 1
        assert self.box["value"] == value
        self.is_forked = max(self.mirror.items(), default=(-1,)) > (self.head, value or 0)
        self.catch_up()

    @rule(advance=st.integers(0, 2))
    def save(self, advance):
        self.head = max(self.head + advance, 0)
        self.box["value"] = self.value = self.value + 1
        self.manager.save(self.head)
        self.disk[self.head], self.has_saved = self.value, True
        for number, value in self.damaged.items():
            if not self.link.is_down and self.mirror.get(number) == value:
                self.disk.setdefault(number, value)
        self.disk, self.damaged = newest(self.disk), {}
        self.catch_up()

    @precondition(lambda self: self.head > 0)
    @rule()
    def save_backwards(self):
        with pytest.raises(ConflictError):
            self.manager.save(self.head - 1)

    @precondition(
        lambda self: self.disk and not (self.link.is_down or self.damaged or self.is_forked)
    )
    @rule(data=st.data())
    def rollback(self, data):
        self.head = data.draw(st.sampled_from(sorted(self.disk | self.mirror)))
        value = max(self.disk.get(self.head, 0), self.mirror.get(self.head, 0))
        assert self.manager.rollback(self.head) == self.head + 1
        assert self.box["value"] == value
        self.has_saved = False
        for files in (self.disk, self.mirror):
            for number in [number for number in files if number > self.head]:
                del files[number]
        self.catch_up()

    @precondition(
        lambda self: self.disk.get(self.head, 0) == self.box["value"] and not self.is_forked
    )
    @rule()
    def damage_the_newest(self):
        damage(self.root / "disk", f"checkpoint-{self.head}.pth")
        self.damaged[self.head] = self.disk.pop(self.head)
        self.requeue()

    @rule()
    def lose_the_disk(self):
        shutil.rmtree(self.root / "disk", ignore_errors=True)
        self.disk, self.damaged = {}, {}
        self.requeue()

    @rule()
    def toggle_the_link(self):
        self.link.is_down = not self.link.is_down
        self.catch_up()

    @invariant()
    def the_files_are_as_the_model_says(self):
        type(self).steps += 1
        is_down, self.link.is_down = self.link.is_down, False
        for name, expected in (("disk", self.disk), ("mirror", self.mirror)):
            found = {}
            for info in ckptmgr.list_checkpoints(self.root / name):
                with suppress(DamagedError):
                    found[info.number] = ckptmgr.load(info.path)["box"]["value"]
            assert found == expected, name
        self.link.is_down = is_down


def test_the_manager_and_the_model_agree(monkeypatch):
    Run.link = Link(monkeypatch)
    limits = settings(max_examples=rounds(25, 200), stateful_step_count=30, phases=[Phase.generate])
    run_state_machine_as_test(Run, settings=limits)
    figure(f"model: {Run.steps} steps")

from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import nn

from ckptmgr.objects.walk import contents, walk


def test_a_walk_reaches_inside_wrapped_modules_and_enters_an_object_at_its_shortest_path():
    layer = nn.Linear(1, 1)
    layer.seen = [3]
    trainer = SimpleNamespace(model=layer)
    trainer.itself = trainer
    paths = [each.dotted_path for each in walk({"t": trainer, "model": nn.DataParallel(layer)})]
    assert paths[:5] == ["", "t", "model", "t.model", "t.itself"]
    assert {"model.weight", "model.seen.0"} <= set(paths)
    assert not [path for path in paths if path.startswith("t.itself.") or "_hooks" in path]


def test_contents_are_found_at_every_path_in_their_order_and_a_circle_ends():
    @dataclass
    class Pair:
        first: object
        second: object

    shared = [torch.zeros(1)]
    box = {"deep": Pair(shared, 1), "shallow": torch.ones(1), "again": shared, "m": nn.Linear(1, 1)}
    box["itself"] = box
    paths = [path for path, _ in contents(box, torch.is_tensor)]
    assert paths == [("deep", "first", 0), ("shallow",), ("again", 0)]

import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import ckptmgr
from ckptmgr import CheckpointError, CheckpointManager, InitFrom, MismatchError, load_weights
from tests.formats import writers
from tests.helpers import Training, assert_same
from tests.loading.test_foreign import prefixed

pytestmark = pytest.mark.usefixtures("either_read")


def named(**children):
    return nn.Sequential(OrderedDict(children))


def net(classes=2):
    return named(body=nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), head=nn.Linear(3, classes))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a"


@pytest.mark.parametrize("save", writers.NESTED)
@pytest.mark.parametrize("use_ema", [False, True])
def test_only_the_weights_bytes_are_read(path, save, use_ema):
    live, ema, model = net(), net(), net()
    optimizer = {"state": {0: {"exp_avg": torch.randn(500_000)}}, "param_groups": []}
    save({"optimizer": optimizer, "model": live.state_dict(), "model_ema": ema.state_dict()}, path)
    with writers.counting_reads() as sizes:
        report = load_weights(model, path, use_ema=use_ema)
    assert_same(model.state_dict(), (ema if use_ema else live).state_dict())
    assert report.loaded == list(model.state_dict())
    assert sum(sizes) < 100_000


@pytest.mark.parametrize("key", ["state_dict", "model_state_dict", "module", "anything"])
@pytest.mark.parametrize("wrappers", ["", "module.", "_orig_mod.module.", "module._orig_mod."])
def test_weights_are_found_under_any_key_and_wrappers(path, key, wrappers):
    torch.save({key: prefixed(wrappers, (saved := net()).state_dict()), "epoch": 1}, path)
    load_weights(nn.DataParallel(model := net()), path)
    assert_same(model.state_dict(), saved.state_dict())


def test_inner_wrappers_and_a_child_that_is_really_called_module(path):
    saved, model = (named(module=net(), body=net().body) for _ in "ab")
    state = prefixed("module.", saved.state_dict())
    inner = {
        k.replace("head.", "head._orig_mod.").replace("y.1", "y.module.1"): state[k] for k in state
    }
    torch.save(inner, path)
    load_weights(model, path, rename={"body.module": "body", "module.body.module": "module.body"})
    assert_same(model.state_dict(), saved.state_dict())
    torch.save(named(body=nn.DataParallel(saved.body)).state_dict(), path)
    assert len(load_weights(named(body=net().body), path).loaded) == 7
    torch.save(named(module=saved.body).state_dict(), path)
    assert load_weights(named(module=net().body), path).loaded[0] == "module.0.weight"


def test_it_is_strict_and_checks_before_it_changes_anything(path):
    torch.save((saved := net(5)).state_dict() | {"old.w": torch.ones(1)}, path)
    (model := net()).add_module("new", nn.PReLU())
    before = copy.deepcopy(model.state_dict())
    ignored = {"missing": "new.*", "unexpected": ["old*"], "mismatched": ["head.[wb]*"]}
    options = {f"ignore_{kind}": globs for kind, globs in ignored.items()}
    for kind in ignored:
        with pytest.raises(MismatchError, match=rf"unchanged: \d {kind}: [^;]* ignore_{kind}\.$"):
            load_weights(model, path, **options | {f"ignore_{kind}": ()})
        assert_same(model.state_dict(), before)
    report = load_weights(model, path, **options)
    assert_same(model.body.state_dict(), saved.body.state_dict())
    assert torch.equal(model.head.weight, before["head.weight"])
    assert str(report).splitlines() == [
        f"Loaded 7 keys from {path}.",
        "  1 missing: new.weight",
        "  1 unexpected: old.w",
        "  2 mismatched: head.weight ((5, 3) in the file, (2, 3) here), head.bias ((5,) in the "
        "file, (2,) here)",
    ]
    with pytest.raises(MismatchError, match="no key would be loaded"):
        load_weights(nn.Embedding(1, 1), path, ignore_missing="*", ignore_unexpected="*")


@pytest.mark.parametrize(
    ("in_file", "here", "option", "value"),
    [
        (lambda n: named(encoder=n, other=nn.PReLU()), lambda n: n, "prefix", "encoder."),
        (lambda n: n, lambda n: named(backbone=n), "rename", {"*": "backbone.*"}),
        (lambda n: named(body=n.body, fc=n.head), lambda n: n, "rename", {"fc.*": "head.*"}),
    ],
)
def test_what_the_error_suggests_works(path, in_file, here, option, value):
    torch.save(in_file(saved := net()).state_dict(), path)
    with pytest.raises(MismatchError) as caught:
        load_weights(here(model := net()), path)
    assert f"With {option}={value!r}" in str(caught.value)
    load_weights(here(model), path, **{option: value})
    assert_same(model.state_dict(), saved.state_dict())


def test_rename_goes_by_whole_parts_and_carries_stars(path):
    torch.save(named(fc=(saved := net()).head, fc2=saved.body).state_dict(), path)
    load_weights(model := net(), path, rename={"fc": "head", "fc2.*.*": "body.*.*"})
    assert_same(model.state_dict(), saved.state_dict())
    with pytest.raises(MismatchError, match="Several keys .* become head.weight"):
        load_weights(model, path, rename={"fc": "head", "fc2.0": "head"})


def test_prefix_picks_among_several_state_dicts(path):
    torch.save({"G": (saved := net()).state_dict(), "D": net().state_dict()}, path)
    with pytest.raises(MismatchError, match="weights under G, D. Pick one, as in prefix='G'"):
        load_weights(net(), path)
    load_weights(model := net().body, path, prefix="G.body")
    assert_same(model.state_dict(), saved.body.state_dict())


def test_ties_lazy_layers_and_ema_wrappers(path):
    tied = named(a=nn.Linear(2, 2), b=nn.Linear(2, 2))
    tied.b.weight = tied.a.weight
    torch.save(named(a=nn.Linear(2, 2), b=nn.Linear(2, 2)).state_dict(), path)
    with pytest.raises(MismatchError, match="tied here, but differ in the file"):
        load_weights(tied, path)
    torch.save((saved := nn.Linear(3, 2)).state_dict(), path)
    load_weights(lazy := nn.LazyLinear(2), path)
    load_weights(ema := AveragedModel(nn.Linear(3, 2)), path)
    assert_same([lazy.state_dict(), ema.module.state_dict()], [saved.state_dict()] * 2)


def test_a_file_without_frozen_weights_needs_its_base(tmp_path):
    (saved := net()).body.requires_grad_(False)
    CheckpointManager(tmp_path, model=saved, skip_frozen=True).save(0)
    with pytest.raises(MismatchError, match="skip_frozen=True, so load its base weights first"):
        load_weights(model := net(), tmp_path)
    model.body = saved.body
    assert load_weights(model, ckptmgr.list_checkpoints(tmp_path)[0]).missing == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_ema": True}, "has no EMA weights"),
        ({"prefix": "bod"}, "has the prefix 'bod'. They begin with body, head"),
        ({"rename": {"a": "*"}}, r"has more \*"),
        ({"ignore_missing": 3}, "ignore_missing=3"),
    ],
)
def test_bad_options(path, options, message):
    torch.save(net().state_dict(), path)
    with pytest.raises(CheckpointError, match=message):
        load_weights(net(), path, **options)


def test_init_from_counts_at_the_first_launch_only(tmp_path, path):
    (saved := Training()).step(2)
    torch.save(saved.model.state_dict(), path)
    manager = (first := Training(seed=1)).manager(tmp_path / "run", init_from=path)
    assert manager.resume() == 0
    assert manager.resumed_from is None
    for module in (first.model, first.ema.module):
        assert_same(module.state_dict(), saved.model.state_dict())
    first.step()
    manager.save(0)
    path.unlink()
    second = Training(seed=2)
    assert second.manager(tmp_path / "run", init_from=path).resume() == 1
    assert_same(second.state(), first.state())


def test_init_from_takes_options_from_anywhere(tmp_path, path):
    torch.save(named(net=(saved := net(5))).state_dict(), path)
    options = f"{{source: {path}, prefix: net, ignore_mismatched: head*}}"
    (config := tmp_path / "c.yaml").write_text(f"directory: {tmp_path}\ninit_from: {options}")
    settings = InitFrom(source=path, prefix="net", ignore_mismatched=["head*"])
    for keywords in ({}, {"init_from": settings}):
        CheckpointManager.from_config(config, model=(model := net()), **keywords).resume()
        assert_same(model.body.state_dict(), saved.body.state_dict())
    with pytest.raises(CheckpointError, match="unknown key 'prefx' .did you mean 'prefix'"):
        CheckpointManager(tmp_path, model=model, init_from={"source": path, "prefx": "a"})
    with pytest.raises(CheckpointError, match="init_from needs a model"):
        CheckpointManager(tmp_path, init_from=path)


def test_a_weight_that_the_models_dtype_cannot_hold_is_refused(tmp_path):
    torch.save({"weight": torch.full((1, 1), 1e6)}, tmp_path / "a.pt")
    with pytest.raises(MismatchError, match="'weight' to torch.float16.*out of range"):
        load_weights(model := nn.Linear(1, 1, bias=False).half(), tmp_path / "a.pt")
    assert model.weight.isfinite()

import dataclasses
from argparse import Namespace
from pathlib import Path

import pydantic
import pytest
import torch
from omegaconf import OmegaConf

from ckptmgr import CheckpointError, CheckpointManager


@dataclasses.dataclass
class Options:
    lr: float
    out: Path


class Model(pydantic.BaseModel):
    lr: float
    out: Path


def recorded(directory, args):
    return torch.load(CheckpointManager(directory, args=args).save(0))["args"]


@pytest.mark.parametrize(
    "make", [Namespace, dict, Options, Model, lambda **values: OmegaConf.create(values)]
)
def test_args_read_as_items_attributes_and_vars(tmp_path, make):
    args = recorded(tmp_path, make(lr=0.1, out=Path("runs")))
    assert args["lr"] == 0.1
    assert args.lr == 0.1
    assert vars(args) == {"lr": 0.1, "out": "runs"}


def test_an_arg_does_not_shadow_a_dict_method(tmp_path):
    assert list(recorded(tmp_path, {"items": 3, "keys": 4}).items()) == [("items", 3), ("keys", 4)]


def test_an_arg_that_is_not_data_is_recorded_by_name(tmp_path):
    args = {"act": torch.nn.GELU, "loss": torch.nn.MSELoss()}
    args["self"] = args
    assert recorded(tmp_path, args) == {"act": "<GELU>", "loss": "<MSELoss>", "self": "..."}


def test_secrets_are_masked_and_their_look_alikes_are_not(tmp_path):
    secrets = {
        "hf_token": "hunter2",
        "wandbApiKey": "hunter2",
        "db": {"password": "hunter2"},
        "credentials": {"id": ["hunter2"]},
        "storage_options": {"key": "hunter2", "secret": "hunter2"},
        "data": "https://me:hunter2@host/a?X-Amz-Signature=hunter2&part=1",
        "wrapped": pydantic.SecretStr("hunter2"),
    }
    harmless = {"tokenizer": "gpt2", "max_tokens": 5, "pad_token": "<pad>", "sort_key": "loss"}
    args = recorded(tmp_path, secrets | harmless)
    assert b"hunter2" not in (tmp_path / "checkpoint-0.pth").read_bytes()
    assert args.data == "https://***@host/a?X-Amz-Signature=***&part=1"
    assert harmless.items() <= args.items()


def test_args_are_never_restored(tmp_path):
    recorded(tmp_path, Namespace(lr=0.1))
    CheckpointManager(tmp_path, args=(args := Namespace(lr=0.2))).resume()
    assert args.lr == 0.2


def test_args_of_another_type_are_refused_at_once(tmp_path):
    with pytest.raises(CheckpointError, match="args must be a Namespace.*not a list"):
        CheckpointManager(tmp_path, args=["--lr", "1"])

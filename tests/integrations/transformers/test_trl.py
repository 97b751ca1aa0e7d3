from functools import partial

import pytest
import torch
from transformers import BitsAndBytesConfig, LlamaForCausalLM

from ckptmgr.deploy.copying import private_copy
from tests.helpers import assert_same
from tests.integrations.transformers.trainers import broken, llama, train, trl_trainer, unbroken
from tests.objects.extras.runs import extras_in

pytestmark = pytest.mark.libraries


@pytest.mark.parametrize("adapter", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
@pytest.mark.sampled
def test_a_run_that_crashes_ends_as_an_unmanaged_one(tmp_path, caplog, kind, adapter):
    build = partial(trl_trainer, kind, tmp_path, adapter=adapter)
    assert_same(broken(build, [3, 4])["weights"], unbroken(build())["weights"])
    paths = list(tmp_path.glob("checkpoint-*.pth"))
    assert paths
    assert [extra for path in paths for extra in extras_in(path)] == []
    assert [record.message for record in caplog.records if record.name == "ckptmgr"] == []


def test_a_reference_model_that_follows_the_policy_is_resumed_too(tmp_path):
    build = partial(trl_trainer, "DPO", tmp_path, sync_ref_model=True, ref_model_sync_steps=2)
    assert_same(broken(build, [3])["weights"], unbroken(build())["weights"])


def test_qlora_resumes_and_leaves_its_quantized_base_out(tmp_path):
    def build():
        quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = LlamaForCausalLM.from_pretrained(
            tmp_path / "base", quantization_config=quantization, device_map="cpu"
        )
        torch.manual_seed(0)
        return trl_trainer("SFT", tmp_path / "run", adapter=True, model=model, max_steps=4)

    llama(hidden_size=64, intermediate_size=64).save_pretrained(tmp_path / "base")
    assert_same(broken(build, [2])["weights"], unbroken(build())["weights"])
    saved = torch.load(tmp_path / "run/checkpoint-3.pth")["model"]
    assert [key for key in saved if key.endswith(".weight") and "lora_" not in key] == []


def test_an_export_runs_its_own_copy_without_the_trainers_autocast(tmp_path):
    train(trainer := trl_trainer("SFT", tmp_path, bf16=True, max_steps=1))
    copy, plain = private_copy(trainer.model).eval(), llama().eval()
    copy.load_state_dict(plain.state_dict())
    ids = torch.tensor([[5, 9, 3]])
    assert_same(copy(input_ids=ids).logits, plain(input_ids=ids).logits)

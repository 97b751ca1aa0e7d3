"""From a model's description and weights to the files and tensors of its folder."""

import json
from collections.abc import Mapping
from typing import NamedTuple

import torch

from ckptmgr.config.export import Precision
from ckptmgr.deploy.errors import ConversionError, ParityError
from ckptmgr.deploy.huggingface.conversions import Conversions, Tensor, TensorGroup
from ckptmgr.deploy.inputs import DTYPES
from ckptmgr.deploy.toolchains import require_modules
from ckptmgr.errors import MismatchError, join_truncated
from ckptmgr.formats.safetensors import CODES
from ckptmgr.objects.huggingface.adapters import ENCODERS, PROMPT
from ckptmgr.objects.huggingface.records import Adapter, Description
from ckptmgr.serialization.lazy import LazyTensor, read


class Servable(NamedTuple):
    """All that goes into a folder. Its tensors may be unread, and are not yet cast."""

    description: Description
    parts: list[TensorGroup]
    header: Mapping[str, str] = {}
    """Further metadata for the safetensors files."""

    @property
    def stem(self) -> str:
        """What the names of its weights' files begin with."""
        if "adapter" in self.description:
            return "adapter_model"
        if self.description["library"] == "diffusers":
            return "diffusion_pytorch_model"
        return "model"

    def dtype_for(self, precision: Precision) -> torch.dtype | None:
        """Return what its floats are cast to. The default precision leaves them as they are."""
        if precision == "fp32":
            return None
        if self.description.get("is_quantized"):
            raise ConversionError(f"A quantized model cannot be cast to {precision}. Leave it out.")
        return DTYPES[precision]

    def floats(self, dtype: torch.dtype | None) -> list[str]:
        """Return the names of its floating-point dtypes, that of its first weight first."""
        layouts = [layout for part in self.parts for layout in part.layout(dtype).values()]
        names = [str(each.dtype) for each in layouts if each.dtype.is_floating_point]
        return [name.removeprefix("torch.") for name in dict.fromkeys(names)]

    def configs(self, dtype: torch.dtype | None) -> dict[str, bytes]:
        """Return its config files. That of a transformers model says which dtype to load."""
        texts = dict(self.description["files"])
        floats = self.floats(dtype)
        if self.stem == "model" and floats:
            config = json.loads(texts["config.json"])
            config["dtype"] = floats[0]
            texts["config.json"] = json.dumps(config, indent=2, sort_keys=True) + "\n"
        return {name: text.encode() for name, text in texts.items()}


def whole_parts(
    description: Description, weights: Mapping[str, object], conversions: Conversions
) -> list[TensorGroup]:
    """Return a model's tensors as `save_pretrained` would write them."""
    omitted = set(description.get("omitted", ()))
    kept = {key: value for key, value in weights.items() if key not in omitted}
    return conversions.undo(tensors_only(kept))


def adapter_tensors(description: Description, weights: Mapping[str, object]) -> dict[str, Tensor]:
    """Return an adapter's tensors under PEFT's keys."""
    adapter = description["adapter"]
    if adapter["omitted"]:
        raise ParityError(
            f"The adapter's folder would lack {join_truncated(adapter['omitted'])}. Name what is "
            "trained outside the adapter in its modules_to_save."
        )
    found = {}
    lacking = []
    for key, own_key in adapter["keys"].items():
        if own_key in weights:
            found[key] = weights[own_key]
        elif key not in adapter["optional"]:
            lacking.append(own_key)
    if lacking:
        raise MismatchError(f"The adapter needs {join_truncated(lacking)}, which was not stored.")
    if adapter["encoder"]:
        found[PROMPT] = _prompt(adapter, description["files"]["adapter_config.json"], weights)
    return tensors_only(found)


def tensors_only(weights: Mapping[str, object]) -> dict[str, Tensor]:
    """Return `weights`, unless one of them is nothing that safetensors can hold."""
    tensors = {}
    for key, value in weights.items():
        if not (isinstance(value, LazyTensor | torch.Tensor) and value.dtype in CODES):
            raise ConversionError(f"{key} is not a tensor that safetensors can hold.")
        tensors[key] = value
    return tensors


def _prompt(adapter: Adapter, config_text: str, weights: Mapping[str, object]) -> torch.Tensor:
    """Run the prompt's encoder, which is one of PEFT's own two classes, and has only sizes."""
    require_modules("huggingface", "peft")
    import peft

    settings = json.loads(config_text) | {"inference_mode": False}
    config = peft.PeftConfig.from_peft_type(**settings)
    with torch.device("meta"):
        encoder = getattr(peft, ENCODERS[settings["peft_type"]])(config)
    own = {key: weights[f"{adapter['encoder']}{key}"] for key in encoder.state_dict()}
    encoder.load_state_dict(read(own), assign=True)
    tokens = torch.arange(encoder.embedding.num_embeddings, device="cpu")
    with torch.no_grad():
        prompt: torch.Tensor = encoder.eval()(tokens[None])[0]
    return prompt

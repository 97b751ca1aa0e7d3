"""Which weights of a PEFT model are its base, which the script loads again at every launch.

A resume refuses frozen weights that differ from those left out. So a frozen parameter is stored
unless all the evidence says that it is still what `from_pretrained` gave.
"""

from collections.abc import Iterator

import torch
from torch import nn
from transformers import PreTrainedModel

from ckptmgr.index.shards import is_a
from ckptmgr.objects.deepspeed.parameters import is_sliced
from ckptmgr.objects.huggingface.adapters import embedding_layers, has_adapter, may_be_resized
from ckptmgr.objects.internals import change_count, own_parameters
from ckptmgr.objects.module_tree import all_parameters, named_parameters
from ckptmgr.objects.wrappers import bare, unwrap

# transformers sets this on each parameter that it loads, and on each module that it builds.
_MARK = "_is_hf_initialized"
# These take the adapter out of the base's weights, by a decomposition that is not exact twice.
_REWRITING_INITS = ("pissa", "corda", "astra", "olora", "loftq", "lora_ga")


def saves_adapter_alone(model: nn.Module) -> bool:
    """Tell whether Trainer's own checkpoints would leave out this model's base."""
    return has_adapter(unwrap(model))


def keys_outside_base(model: nn.Module) -> set[str]:
    """Return the keys of the parameters that the script may not be able to build again."""
    with bare(model) as root:
        base = _from_transformers(root)
        base -= {id(parameter) for parameter in _touched_by_peft(root)}
        base -= {id(parameter) for parameter in _changed_embeddings(root)}
        parameters = named_parameters(root)
        return {key for key, parameter in parameters if id(parameter) not in base}


def _from_transformers(root: nn.Module) -> set[int]:
    """Return the ids of the parameters that transformers supplied, by the finest marks there are.

    A model that was copied or sharded, or built from a config, has marks only on its modules. One
    with no marks at all has nothing to tell its weights apart.
    """
    loaded = [parameter for parameter in all_parameters(root) if getattr(parameter, _MARK, False)]
    if loaded:
        return {id(parameter) for parameter in loaded if _is_as_loaded(parameter)}
    built = [module for module in root.modules() if vars(module).get(_MARK)]
    owners = built or root.modules()
    return {id(parameter) for owner in owners for parameter in own_parameters(owner).values()}


def _is_as_loaded(parameter: torch.Tensor) -> bool:
    # Under ZeRO-3, transformers copies into a parameter, where it would otherwise replace it.
    return change_count(parameter) <= (1 if is_sliced(parameter) else 0)


def _touched_by_peft(root: nn.Module) -> Iterator[torch.Tensor]:
    """Yield the parameters of every adapter, trained or not, and those that it has rewritten."""
    configs = {}
    for module in root.modules():
        configs.update(vars(module).get("peft_config", {}))
    configs.update(getattr(root, "peft_config", {}))
    telling_names = set(configs)
    for config in configs.values():
        init = str(getattr(config, "init_lora_weights", ""))
        if init.lower().startswith(_REWRITING_INITS):
            telling_names.add("base_layer")
    for key, parameter in named_parameters(root):
        if telling_names.intersection(key.split(".")):
            yield parameter


def _changed_embeddings(root: nn.Module) -> Iterator[nn.Parameter]:
    """Yield the embeddings that PEFT would save: all, if any is resized or has an adapter."""
    for model in _outermost_pretrained(root):
        layers = embedding_layers(model)
        is_targeted = any(is_a(layer, "BaseTunerLayer") for layer in layers)
        if is_targeted or may_be_resized(model):
            for layer in layers:
                yield from layer.parameters()


def _outermost_pretrained(module: nn.Module) -> Iterator[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        yield module
        return
    for child in module.children():
        yield from _outermost_pretrained(child)

"""Which weights of a PEFT model are its base, which the script loads again at every launch.

A resume refuses frozen weights that differ from those left out. So a frozen parameter is stored
unless all the evidence says that it is still what `from_pretrained` gave.
"""

from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel

from ckptmgr.index.shards import is_a
from ckptmgr.objects.internals import change_count
from ckptmgr.objects.wrappers import bare, unwrap

# transformers sets this on each parameter that it loads, and on each module that it builds.
_MARK = "_is_hf_initialized"
# These take the adapter out of the base's weights, by a decomposition that is not exact twice.
_REWRITING_INITS = ("pissa", "corda", "astra", "olora", "loftq", "lora_ga")
_EMBEDDING_GETTERS = ("get_input_embeddings", "get_output_embeddings")


def saves_adapter_alone(model: nn.Module) -> bool:
    """Tell whether Trainer's own checkpoints would leave out this model's base."""
    root = unwrap(model)
    if isinstance(root, PreTrainedModel):
        return bool(getattr(root, "_hf_peft_config_loaded", False))
    return is_a(root, "PeftModel")


def keys_outside_base(model: nn.Module) -> set[str]:
    """Return the keys of the parameters that the script may not be able to build again."""
    with bare(model) as root:
        base = _from_transformers(root)
        base -= {id(parameter) for parameter in _touched_by_peft(root)}
        base -= {id(parameter) for parameter in _changed_embeddings(root)}
        parameters = root.named_parameters(remove_duplicate=False)
        return {key for key, parameter in parameters if id(parameter) not in base}


def _from_transformers(root: nn.Module) -> set[int]:
    """Return the ids of the parameters that transformers supplied, by the finest marks there are.

    A model that was copied or sharded, or built from a config, has marks only on its modules. One
    with no marks at all has nothing to tell its weights apart.
    """
    loaded = [parameter for parameter in root.parameters() if getattr(parameter, _MARK, False)]
    if loaded:
        return {id(parameter) for parameter in loaded if change_count(parameter) == 0}
    built = [module for module in root.modules() if vars(module).get(_MARK)]
    owners = built or root.modules()
    return {id(parameter) for owner in owners for parameter in owner.parameters(recurse=False)}


def _touched_by_peft(root: nn.Module) -> Iterator[nn.Parameter]:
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
    for key, parameter in root.named_parameters(remove_duplicate=False):
        if telling_names.intersection(key.split(".")):
            yield parameter


def _changed_embeddings(root: nn.Module) -> Iterator[nn.Parameter]:
    """Yield the embeddings that PEFT would save: all, if any is resized or has an adapter."""
    for model in _outermost_pretrained(root):
        layers = list(_embedding_layers(model))
        is_targeted = any(is_a(layer, "LoraLayer") for layer in layers)
        if is_targeted or _may_be_resized(model):
            for layer in layers:
                yield from layer.parameters()


def _outermost_pretrained(module: nn.Module) -> Iterator[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        yield module
        return
    for child in module.children():
        yield from _outermost_pretrained(child)


def _embedding_layers(model: PreTrainedModel) -> Iterator[nn.Module]:
    for getter in _EMBEDDING_GETTERS:
        try:
            layer = getattr(model, getter)()
        except (AttributeError, NotImplementedError):  # as for a model of images
            continue
        if isinstance(layer, nn.Module):
            yield layer


def _may_be_resized(model: PreTrainedModel) -> bool:
    """A resize keeps the parameter and its mark, so compare the vocabulary with the original's."""
    size = getattr(model.config.get_text_config(), "vocab_size", None)
    if size is None:
        return False
    if not model.name_or_path:  # it was built from a config, and inner modules recall its size
        return any(vars(module).get("vocab_size", size) != size for module in model.modules())
    try:
        original = type(model.config).from_pretrained(model.name_or_path, local_files_only=True)
    except (OSError, ValueError):
        return True
    return bool(getattr(original.get_text_config(), "vocab_size", None) != size)

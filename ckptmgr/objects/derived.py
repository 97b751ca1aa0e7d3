"""The weights that torch's hooks work out before each forward pass, as under `prune`."""

from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ckptmgr.objects.internals import hooks_before_forward
from ckptmgr.objects.wrappers import parts


def derived_names(module: nn.Module) -> list[str]:
    """Return the attributes of this one module that such a hook sets."""
    names = []
    for hook in hooks_before_forward(module):
        if isinstance(hook, WeightNorm | SpectralNorm):
            names.append(hook.name)
        elif isinstance(hook, BasePruningMethod):
            names.append(hook._tensor_name)
    return names


def derive_weights(root: nn.Module) -> None:
    """Work them out from the weights that a tree has now, and change nothing else."""
    for _, module in parts(root):
        for hook in hooks_before_forward(module):
            if isinstance(hook, SpectralNorm):
                setattr(module, hook.name, hook.compute_weight(module, do_power_iteration=False))
            elif isinstance(hook, WeightNorm | BasePruningMethod):
                hook(module, ())

"""BYOL's moving-average target (Grill et al. 2020, arXiv 2006.07733)."""

import re

import torch
from torch import Tensor, nn

_WRAPPERS = re.compile(r"(?<![^.])_orig_mod\.")  # what torch.compile adds to a name


@torch.no_grad()
def update_ema(target: nn.Module, online: nn.Module, *, decay: float) -> None:
    """`target = decay * target + (1 - decay) * online`, in one fused call.

    Tensors are paired by name, and `online` may have more, such as a predictor. Floating-point
    buffers are averaged too; integer ones are copied. Either module may be wrapped or compiled.
    """
    if not 0 <= decay <= 1:
        raise ValueError(f"decay must be between 0 and 1, not {decay}")
    sources = _named_tensors(online)
    pairs = {}  # by identity, so that a tied weight moves once
    for name, tensor in _named_tensors(target).items():
        if name not in sources or sources[name].shape != tensor.shape:
            raise ValueError(f"the online module has no {name} of shape {tuple(tensor.shape)}")
        if sources[name] is tensor:
            raise ValueError(f"target and online share {name}; make the target a deep copy")
        pairs[id(tensor)] = (tensor, sources[name].to(tensor.dtype))
    averaged = [pair for pair in pairs.values() if pair[0].is_floating_point()]
    copied = [pair for pair in pairs.values() if not pair[0].is_floating_point()]
    if averaged:
        torch._foreach_lerp_([old for old, _ in averaged], [new for _, new in averaged], 1 - decay)
    if copied:
        torch._foreach_copy_([old for old, _ in copied], [new for _, new in copied])


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside DDP's and torch.compile's wrappers."""
    while True:
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module.get_submodule("_orig_mod")
        else:
            return module


def _named_tensors(module: nn.Module) -> dict[str, Tensor]:
    entries = unwrapped(module).state_dict(keep_vars=True).items()
    return {_WRAPPERS.sub("", name): value for name, value in entries if torch.is_tensor(value)}

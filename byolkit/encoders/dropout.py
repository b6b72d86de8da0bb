"""A quicker dropout for CPUs, where torch's draws and keeps a whole number for each element."""

from typing import Any

import torch
from torch import Tensor, nn

from byolkit.core.pt.devices import full_precision

_LEVELS = 1 << 16  # each element gets 16 random bits
_ATTENTION = "byolkit"
_PLAIN_ATTENTION = ("bert", "roberta", "xlm-roberta", "distilbert")


def use_quick_dropout(model: nn.Module) -> None:
    """Swap the model's dropout, and a BERT's attention, for those below.

    The masks then differ from torch's for the same seed, and have the same distribution.
    """
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register(_ATTENTION, _attention)
    AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
    for module in model.modules():
        if type(module) is nn.Dropout:
            module.__class__ = _QuickDropout
    if isinstance(model, PreTrainedModel) and model.config.model_type in _PLAIN_ATTENTION:
        model.set_attn_implementation(_ATTENTION)


def set_dropout(model: nn.Module, probability: float | None) -> None:
    """None leaves the model's own."""
    for module in model.modules():
        if probability is not None and isinstance(module, nn.Dropout):
            module.p = probability


class _QuickDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        is_quick = self.training and _is_quicker(input, self.p)
        return _dropped(input, self.p) if is_quick else super().forward(input)


def _is_quicker(values: Tensor, p: float) -> bool:
    return values.is_cpu and 0 < round(p * _LEVELS) < _LEVELS and not torch.compiler.is_compiling()


def _dropped(values: Tensor, p: float) -> Tensor:
    """Cuts each 64-bit draw into four, so `p` is rounded to a multiple of 1/65,536."""
    dropped = round(p * _LEVELS)
    draws = torch.empty(-(-values.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    bits = draws.view(torch.int16)[: values.numel()].view(values.shape)
    return (values * (bits >= dropped - _LEVELS // 2)).mul_(_LEVELS / (_LEVELS - dropped))


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float,
    dropout: float = 0.0,
    **others: Any,
) -> tuple[Tensor, None]:
    """torch's attention, except with dropout on a CPU, for which it has no fused kernel.

    Inputs are (rows, heads, width, head size), and the output is (rows, width, heads, head size).
    """
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if module.is_causal or not _is_quicker(query, dropout):
        settings: dict[str, Any] = others | {"scaling": scaling, "dropout": dropout}
        if query.is_cpu and query.requires_grad and query.dtype == torch.bfloat16:
            with full_precision(query.device):  # the kernel's backward is slow in bf16
                in_fp32 = query.float(), key.float(), value.float()
                return sdpa_attention_forward(module, *in_fp32, attention_mask, **settings)
        return sdpa_attention_forward(module, query, key, value, attention_mask, **settings)
    scores = (query @ key.mT).mul_(scaling)
    if attention_mask is not None and attention_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attention_mask, -torch.inf)
    elif attention_mask is not None:
        scores = scores + attention_mask
    weights = _dropped(scores.softmax(-1).to(value.dtype), dropout)
    return (weights @ value).transpose(1, 2).contiguous(), None

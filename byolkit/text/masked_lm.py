"""Any Hugging Face masked LM, with its vocabulary head run only where it is needed."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForMaskedLM

from byolkit.base.errors import UserError
from byolkit.encoders.dropout import use_quick_dropout
from byolkit.encoders.packed import PackedTexts, model_inputs
from byolkit.encoders.pretrained import load_tokenizer, load_weights, loading
from byolkit.pt.optimizers import freeze_unused

_FLAG = "--model_name_or_path"


def load_masked_lm(
    name: str,
    *,
    config_name: str | None = None,
    tokenizer_name: str | None = None,
    checkpoint: Path | None = None,
    quick_dropout: bool = True,
) -> tuple[Any, Any]:
    """The model and its tokenizer: a checkpoint's, pretrained, or new from `config_name`."""
    if checkpoint:
        name, config_name, tokenizer_name = str(checkpoint), None, None
    if Path(name).is_file():
        raise UserError(
            f"{_FLAG}: {name} is a file. Name the model's folder, or give a config.json to "
            "--config_name to start from random weights."
        )
    tokenizer = load_tokenizer(
        tokenizer_name or name, "--tokenizer_name" if tokenizer_name else _FLAG
    )
    if tokenizer.mask_token_id is None or tokenizer.pad_token_id is None:
        raise UserError(
            f"{_FLAG}: {tokenizer_name or name} has no mask and padding tokens, so it is no masked "
            "LM. Choose an encoder such as roberta-base."
        )
    if config_name is None:
        model = load_weights(AutoModelForMaskedLM, name, _FLAG)
    else:
        model = _with_random_weights(config_name, tokenizer)
    if quick_dropout:
        use_quick_dropout(model)
    freeze_unused(model.base_model, lambda: model.base_model(torch.full((1, 2), 5))[0])
    return model, tokenizer


def _with_random_weights(config_name: str, tokenizer: Any) -> Any:
    with loading(config_name, "--config_name"):
        config = AutoConfig.from_pretrained(config_name, trust_remote_code=False)
        config.vocab_size, config.pad_token_id = len(tokenizer), tokenizer.pad_token_id
        return AutoModelForMaskedLM.from_config(config, trust_remote_code=False).float()


def predict_masked(masked_lm: Any, texts: PackedTexts, positions: Tensor) -> tuple[Tensor, Tensor]:
    """All token states, (rows * width, hidden), and the logits at `positions` among them.

    Heads differ by architecture, but each reads its encoder's output. So a hook swaps that output
    for the chosen states.
    """
    states: list[Tensor] = []

    def keep_chosen(module: nn.Module, inputs: Any, output: Any) -> Any:
        states.append(output.last_hidden_state.flatten(0, 1))
        output.last_hidden_state = states[0].index_select(0, positions)[None]
        return output

    with masked_lm.base_model.register_forward_hook(keep_chosen):
        logits = masked_lm(**model_inputs(masked_lm.base_model, texts)).logits
    return states[0], logits[0]

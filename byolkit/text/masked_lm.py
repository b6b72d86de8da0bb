"""Any Hugging Face masked LM, with its vocabulary head run only where it is needed."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

from byolkit.encoders.packed import PackedTexts, model_inputs

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.modeling_outputs import BaseModelOutput


def predict_masked(
    masked_lm: "PreTrainedModel", texts: PackedTexts, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """All token states, (rows * width, hidden), and the logits at `positions` among them.

    Heads differ by architecture, but each reads its encoder's output. So a hook swaps that output
    for the chosen states.
    """
    states: list[Tensor] = []

    def keep_chosen(
        module: nn.Module, inputs: object, output: "BaseModelOutput"
    ) -> "BaseModelOutput":
        assert output.last_hidden_state is not None
        states.append(output.last_hidden_state.flatten(0, 1))
        output["last_hidden_state"] = states[0].index_select(0, positions)[None]
        return output

    with masked_lm.base_model.register_forward_hook(keep_chosen):
        logits = masked_lm(**model_inputs(masked_lm.base_model, texts)).logits
    return states[0], logits[0]

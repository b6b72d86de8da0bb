"""A frozen encoder's pass over many texts, in the batches that are quickest on its device."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import TypeVar

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from byolkit.core.gathering import gather_objects
from byolkit.core.pt.devices import full_precision, to_device
from byolkit.core.pt.parallel import in_parallel
from byolkit.encoders.lengths import batches_by_length
from byolkit.encoders.packed import PackedTexts, Packer
from byolkit.encoders.quantization import is_int8
from byolkit.evaluator import evaluation_mode

Result = TypeVar("Result")
Sequences = Sequence[Sequence[int]]  # the token ids of each text
Forward = Callable[[PackedTexts], Tensor]  # gives a vector for each text

_TOKENS_IN_A_GPU_BATCH = 16_384  # with far fewer, the GPU waits for Python
_TOKENS_IN_A_CPU_BATCH = 1024  # more are hardly quicker, and leave cores idle at the end
# A CPU is quicker on texts of one length, which need no attention mask. But each forward reads all
# weights from memory, so a batch with fewer tokens than this is topped up with shorter texts.
_MIXED_TOKENS_IN_A_CPU_BATCH = 512


def map_batches(
    function: Callable[[list[int]], Result],
    lengths: Sequence[int],
    network: nn.Module,
    max_rows: int | None = None,
) -> tuple[list[int], list[Result]]:
    """Call `function` on batches of row numbers, with `network` in evaluation mode.

    Returns the row numbers as the batches hold them, and each batch's result. On a CPU, `function`
    runs on several threads at once. An int8 network overrules mixed precision.
    """
    device = next(network.parameters()).device
    on_cpu = device.type == "cpu"
    has_eight_bits = is_int8(network)
    max_tokens = _TOKENS_IN_A_CPU_BATCH if on_cpu else _TOKENS_IN_A_GPU_BATCH
    mixed_tokens = _MIXED_TOKENS_IN_A_CPU_BATCH if on_cpu else max_tokens
    if has_eight_bits:
        # A mask changes a float's last bits, and rounding would magnify that. Without one, no
        # vector depends on its batch.
        mixed_tokens = 0
    batches = batches_by_length(
        lengths, max_rows=max_rows or len(lengths), mixed_tokens=mixed_tokens, max_tokens=max_tokens
    )
    # Those with the most tokens start first, so that the cores finish at about the same time.
    batches.sort(key=lambda rows: len(rows) * lengths[rows[0]], reverse=True)
    with (
        torch.no_grad(),
        evaluation_mode(network),
        full_precision(device) if has_eight_bits else nullcontext(),
        torch.compiler.set_stance("force_eager"),  # threads cannot compile layers at the same time
    ):
        results = in_parallel(function, batches) if on_cpu else list(map(function, batches))
    return list(chain.from_iterable(batches)), results


def embed_sequences(
    sequences: Sequences,
    forward: Forward,
    *,
    network: nn.Module,
    packer: Packer,
    max_rows: int | None = None,
) -> Tensor:
    """The vectors (sequences, size) in order, in fp32 on the CPU.

    `network` holds the weights that `forward` uses, and may be `forward` itself.
    """
    device = next(network.parameters()).device

    def embed_batch(rows: list[int]) -> Tensor:
        vectors = forward(to_device(packer([sequences[row] for row in rows]), device))
        # CUDA goes on while the next batch is packed. A TPU computes nothing until this copy.
        return vectors if vectors.is_cuda else vectors.cpu()

    lengths = [packer.fixed_width or len(ids) for ids in sequences]
    rows, parts = map_batches(embed_batch, lengths, network, max_rows)
    return torch.cat(parts).float().cpu()[torch.tensor(rows).argsort()]


def embed_on_all_processes(
    embed: Callable[[Sequences], Tensor], sequences: Sequences, accelerator: Accelerator
) -> Tensor:
    """Each process embeds a part, in the run's precision, and all get all vectors in order."""
    count = accelerator.num_processes
    rank = accelerator.process_index
    own = sequences[rank * len(sequences) // count : (rank + 1) * len(sequences) // count]
    with accelerator.autocast():
        parts = [embed(own)] if own else []
    if count > 1:
        parts = list(chain.from_iterable(gather_objects(parts)))
    return torch.cat(parts)

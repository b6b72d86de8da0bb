"""The text step. Frameworks load inside the contenders, each of which has its own process."""

import copy
import itertools
import os
import tempfile
from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from report import Settings, met, speed_row
from turns import Clock, Contender, best_device, run_script, script_options, take_turns

from byolkit.core.console import format_bytes
from byolkit.core.runs.hardware import faster_precision

SCRIPT = "pretrain_roberta_byol.py"
_MEGABATCH = 50  # the batches that the Trainer sorts by length at a time


def sentences(settings: Settings) -> Iterator[list[str]]:
    options = _options(settings, settings.data("sentences/wiki.txt"))
    ours = partial(run_script, SCRIPT, options, work=partial(useful_flops, settings.text_model))
    contenders: dict[str, Contender] = {"ours": ours, "plain": partial(plain_step, options)}
    contenders["matmul"] = matmul
    if _has_bf16():
        contenders["bf16"] = partial(ours, precision="bf16")
    records = take_turns(contenders, settings.turns)
    yield speed_row("text step", "the plain step", records["ours"], records["plain"], 3)
    own, theirs = (records[name].activation_bytes for name in ("ours", "plain"))
    share = [f"{own / theirs:.2f}x", "", "0.5x", met(own <= theirs / 2)]
    yield ["its activations", "the plain step's", *share, format_bytes(own), format_bytes(theirs)]
    yield speed_row("its useful FLOP/s", "matmul alone", records["ours"], records["matmul"], 0.8)
    if "bf16" in records:
        yield speed_row("the same in bf16", "our fp32", records["bf16"], records["ours"], 1.8)
    else:
        yield ["the same in bf16", "our fp32", "no bf16 here", "", "1.8x", "", "", ""]


def default_step(settings: Settings) -> Iterator[list[str]]:
    """Both see the same texts. The bank is small, so that filling it takes little time."""
    options = {"model_name_or_path": settings.text_model, "max_train_samples": 640}
    options |= {"train_file": settings.data("sentences/wiki.txt")}
    options |= {"per_device_train_batch_size": settings.text_batch_size}
    contenders = {
        "ours": partial(run_script, SCRIPT, options),
        "alone": partial(run_script, SCRIPT, options | {"byol_weight": 0, "dropout": 0}),
    }
    records = take_turns(contenders, settings.turns)
    yield speed_row(
        "the step with neighbours",
        "masked LM alone",
        records["ours"],
        records["alone"],
        round(1 / 1.4, 3),
    )


def full_blocks(settings: Settings) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as scratch:
        one_text = Path(scratch, "text.txt")  # which the script cuts into even blocks
        one_text.write_text(settings.data("sentences/wiki.txt").read_text().replace("\n", " "))
        options = _options(settings, one_text)
        ours = partial(run_script, SCRIPT, options, work=partial(useful_flops, settings.text_model))
        records = take_turns({"ours": ours, "plain": partial(plain_step, options)}, settings.turns)
    yield speed_row(
        "text step, full blocks", "the plain step", records["ours"], records["plain"], 1.4
    )


def masked_lm_alone(settings: Settings) -> Iterator[list[str]]:
    options = _options(settings, settings.data("sentences/wiki.txt")) | {"byol_weight": 0}
    ours = partial(run_script, SCRIPT, options, work=tokens)
    records = take_turns({"ours": ours, "theirs": partial(trainer, options)}, settings.turns, 2)
    yield speed_row("masked LM alone", "Trainer", records["ours"], records["theirs"], 1.3)


def _options(settings: Settings, train_file: Path) -> dict[str, Any]:
    return {
        "model_name_or_path": settings.text_model,
        "train_file": train_file,
        "per_device_train_batch_size": settings.text_batch_size,
        "num_neighbors": 0,
    }


def _has_bf16() -> bool:
    import torch

    capability = torch.cuda.get_device_capability() if torch.cuda.is_available() else None
    return faster_precision(best_device().type, capability) == "bf16"


def tokens(batch: Any) -> float:
    return float(batch.texts.lengths.sum())


def useful_flops(model: str, batch: Any) -> float:
    """Matrix products on real tokens. A backward costs two forwards; the target adds one."""
    config, lengths = _config(model), batch.texts.lengths.double()
    hidden = config.hidden_size
    weights = 4 * hidden**2 + 2 * hidden * config.intermediate_size
    layer = float((2 * weights * lengths + 4 * hidden * lengths**2).sum())
    head = 2 * hidden * (hidden + config.vocab_size) * len(batch.masks.labels)
    return 4 * config.num_hidden_layers * layer + 3 * head


@cache
def _config(model: str) -> Any:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(model)


def matmul(clock: Clock) -> None:
    import torch

    side = 2048 if best_device().type == "cpu" else 8192
    left, right, product = torch.randn(3, side, side, device=best_device())
    for _ in clock.forever():
        for _ in range(8):
            torch.mm(left, right, out=product)
            clock.work += 2 * side**3


def plain_step(flags: Mapping[str, Any], clock: Clock) -> None:
    """Our own batches, padded to their longest text; four forwards, each with the full head."""
    import pretrain_roberta_byol as script
    import torch
    from accelerate import Accelerator

    from byolkit import byol_loss
    from byolkit.core import pt
    from byolkit.core.runs.processes import Processes

    accelerator = Accelerator()
    run: Any = SimpleNamespace(checkpoint=None, processes=Processes())
    base_model, data, options = script.load(script_options(script, flags), run)
    online, _, make_batch = script.build(base_model, data, options, accelerator)
    pad_id = base_model.tokenizer.pad_token_id
    loader = pt.StepLoader(data.train, make_batch, options, accelerator)
    target = copy.deepcopy(online).eval()
    optimizer = torch.optim.AdamW(online.parameters(), options.learning_rate)

    def forward(model: Any, ids: Any, labels: Any = None) -> Any:
        mask = (ids != pad_id).long()
        output = model.masked_lm(ids, attention_mask=mask, labels=labels, output_hidden_states=True)
        pooled = (output.hidden_states[-1] * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return output.loss, model.projector(pooled)

    for _, (_, _, [batch]) in zip(clock.forever(), loader.after(0), strict=False):
        clock.work += useful_flops(options.model_name_or_path, batch)
        masked, clean, labels = _padded(batch, pad_id)
        (loss, first), (_, second) = forward(online, masked, labels), forward(online, clean)
        with torch.no_grad():
            targets = [forward(target, ids)[1] for ids in (clean, masked)]
        for projection, other_view in zip((first, second), targets, strict=True):
            loss = loss + byol_loss(online.get_submodule("predictor")(projection), other_view)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(online.parameters(), options.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        for old, new in zip(target.parameters(), online.parameters(), strict=True):
            old.data = options.ema_decay * old.data + (1 - options.ema_decay) * new.data


def _padded(batch: Any, pad_id: int) -> tuple[Any, Any, Any]:
    from torch.nn.utils.rnn import pad_sequence

    flat = batch.texts.input_ids.flatten()
    spans = zip(batch.texts.starts.tolist(), batch.texts.lengths.tolist(), strict=True)
    texts = [flat[start : start + length] for start, length in spans]
    half = len(texts) // 2
    masked, clean = (pad_sequence(view, True, pad_id) for view in (texts[:half], texts[half:]))
    labels = masked.new_full(masked.shape, -100)
    labels[batch.masks.texts, batch.masks.offsets] = batch.masks.labels
    return masked, clean, labels


def trainer(options: Mapping[str, Any], clock: Clock) -> None:
    """Length grouping runs from long batches to short ones, so a turn takes one from each half."""
    import torch
    import transformers
    from transformers.trainer_pt_utils import get_length_grouped_indices

    name, size = options["model_name_or_path"], options["per_device_train_batch_size"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    lines = options["train_file"].read_text().splitlines()
    texts = tokenizer(lines, truncation=True, max_length=128)["input_ids"]
    order = get_length_grouped_indices(
        list(map(len, texts)), size, _MEGABATCH, torch.Generator().manual_seed(0)
    )
    grouped = [[texts[i] for i in order[at : at + size]] for at in range(0, len(order), size)]
    batches = grouped[_MEGABATCH // 4 :: _MEGABATCH // 2]
    rows = [{"input_ids": ids} for ids in itertools.chain.from_iterable(batches)]
    train_with_trainer(
        transformers.AutoModelForMaskedLM.from_pretrained(name),
        transformers.DataCollatorForLanguageModeling(tokenizer),
        rows,
        size,
        clock,
    )


def train_with_trainer(model: Any, collator: Any, rows: list[Any], size: int, clock: Clock) -> None:
    """On `rows` in their order, with fused AdamW. Its work is their tokens."""
    import transformers

    def on_step_begin(args: Any, state: Any, control: Any, **others: Any) -> None:
        clock.tick()
        start = state.global_step * size % len(rows)
        clock.work += sum(len(row["input_ids"]) for row in rows[start : start + size])

    timing: Any = transformers.TrainerCallback()
    timing.on_step_begin = on_step_begin
    arguments = transformers.TrainingArguments(
        os.curdir,
        per_device_train_batch_size=size,
        max_steps=100_000,
        optim="adamw_torch_fused",
        weight_decay=0.01,
        train_sampling_strategy="sequential",
        save_strategy="no",
        disable_tqdm=True,
        dataloader_pin_memory=best_device().type == "cuda",
    )
    transformers.Trainer(model, arguments, collator, rows, callbacks=[timing]).train()

"""Masked LM + BYOL on RoBERTa, and nothing else. Read this script first.

    python scripts/examples/minimal_text.py --train_file corpus.txt --output_dir runs/minimal

Each text is masked twice. The online network fills in the masks, and predicts from each view what
the target, its moving average, makes of the other view. Run the same command again to resume.
Under `accelerate launch`, it runs on several processes.
"""

import copy
import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import AutoModelForMaskedLM, AutoTokenizer, PreTrainedModel

from byolkit import Evaluator, byol_loss, update_ema
from byolkit.core import pt
from byolkit.core.data.examples import hold_out
from byolkit.core.errors import refusing
from byolkit.core.lines import read_lines
from byolkit.core.options import AdamOptions, LoaderOptions, adjustable, option, parse_options
from byolkit.core.runs import Run, ema_schedule, learning_rate_schedule

IGNORED = -100  # the label that cross_entropy skips
Batch = dict[str, Tensor]  # input_ids, attention_mask and labels, each (texts, 2 views, tokens)


@dataclass(frozen=True)
class Options(AdamOptions, LoaderOptions):
    """Masked LM + BYOL."""

    train_file: str = adjustable(..., "A text file with one example on each line.")
    model_name_or_path: str = option("roberta-base", "A masked LM, on the Hub or in a folder.")
    max_seq_length: int = option(64, "Longer texts are cut to this many tokens.", at_least=3)
    mlm_probability: float = option(0.15, "The fraction of tokens to mask.", above=0, at_most=1)
    ema_decay: float = option(0.99, "How slowly the target follows.", at_least=0, at_most=1)

    usual_options = ("model_name_or_path", "train_file", "output_dir", "max_steps", "save_steps")


class MaskedTexts(torch.utils.data.Dataset[Batch]):
    """Two maskings of each text. The loader seeds torch for each example, so they resume."""

    def __init__(self, texts: list[str], model: str | Path, options: Options) -> None:
        self.texts = texts
        self.options = options
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.fingerprint = hashlib.sha256(repr(texts).encode()).hexdigest()  # a resume checks it

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> Batch:
        views = [self.texts[index]] * 2
        length = self.options.max_seq_length
        encoded = self.tokenizer(views, max_length=length, truncation=True, padding="max_length")
        ids = torch.tensor(encoded["input_ids"])
        is_special = torch.isin(ids, torch.tensor(self.tokenizer.all_special_ids))
        is_masked = (torch.rand(ids.shape) < self.options.mlm_probability) & ~is_special
        return {
            "input_ids": ids.masked_fill(is_masked, self.tokenizer.mask_token_id),
            "attention_mask": torch.tensor(encoded["attention_mask"]),
            "labels": ids.masked_fill(~is_masked, IGNORED),
        }


def mean_pool(states: Tensor, mask: Tensor) -> Tensor:
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class Online(nn.Module):
    def __init__(self, masked_lm: PreTrainedModel) -> None:
        super().__init__()
        self.masked_lm = masked_lm
        self.encoder = masked_lm.base_model
        self.projector = pt.mlp_head(masked_lm.config.hidden_size, 1024, 256, norm="layer")
        self.predictor = pt.mlp_head(256, 1024, 256, norm="layer")

    def forward(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Logits (views, tokens, vocabulary), and predictions (views, 256)."""
        output = self.masked_lm(ids, attention_mask=mask, output_hidden_states=True)
        embeddings = mean_pool(output.hidden_states[-1], mask)
        return output.logits, self.predictor(self.projector(embeddings))


def train(options: Options, accelerator: Accelerator, run: Run) -> None:
    lines = [line for _, line in read_lines(Path(options.train_file)) if line.strip()]
    parts = hold_out(lines, max_train=options.max_train_samples, max_eval=options.max_eval_samples)
    source = run.checkpoint or options.model_name_or_path
    with refusing(f"cannot load {source}", "Check --model_name_or_path.", OSError, ValueError):
        masked_lm = AutoModelForMaskedLM.from_pretrained(source, dtype=torch.float32)
        training, held_out = (MaskedTexts(texts, source, options) for texts in parts)
    loader = pt.StepLoader(training, pt.collate, options, accelerator)
    eval_loader = pt.evaluation_loader(
        held_out, pt.collate, accelerator, batch_size=options.per_device_eval_batch_size
    )
    evaluator = Evaluator(eval_loader, accelerator=accelerator)

    model = Online(masked_lm).train().to(accelerator.device)
    target = copy.deepcopy(nn.ModuleDict({"encoder": model.encoder, "projector": model.projector}))
    target.requires_grad_(False).eval()  # only `update_ema` changes it
    online, optimizer = accelerator.prepare(model, pt.adamw(model, options))
    state = pt.TrainingState(
        accelerator, exported=masked_lm, online=online, target=target, optimizer=optimizer
    )
    state.load(run.checkpoint)

    def losses(online: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """Both losses, with one value for each text."""
        ids = batch["input_ids"].flatten(0, 1)
        mask = batch["attention_mask"].flatten(0, 1)
        logits, predictions = online(ids, mask)
        with accelerator.autocast():
            states = target["encoder"](ids, attention_mask=mask).last_hidden_state
            projections = target["projector"](mean_pool(states, mask))

        labels = batch["labels"].flatten(1)
        token_losses = cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        mlm = token_losses.view_as(labels).sum(1) / (labels != IGNORED).sum(1).clamp(min=1)
        other_views = projections.unflatten(0, (-1, 2)).flip(1)
        byol = byol_loss(predictions.view_as(other_views), other_views, reduction="none").sum(1)
        return {"mlm_loss": mlm, "byol_loss": byol}

    def export(folder: Path) -> None:
        masked_lm.save_pretrained(folder)
        training.tokenizer.save_pretrained(folder)

    def evaluate(step: int) -> None:
        if run.log_evaluation(step, evaluator.evaluate(online, losses)):
            run.save_best(export)  # by --metric_for_best_model, if that is given

    run.start(loader, evaluation_data=held_out.fingerprint)
    learning_rate = learning_rate_schedule(options, run.total_steps)
    ema_decay = ema_schedule(options.ema_decay, run.total_steps)
    if run.should_evaluate(run.step):
        evaluate(run.step)
    for step, batches in run.steps(loader):  # it begins where the last launch stopped
        state.snapshot()
        for batch in pt.accumulate(batches, online):
            terms = {name: values.mean() for name, values in losses(online, batch).items()}
            loss = (terms["mlm_loss"] + terms["byol_loss"]) / len(batches)
            accelerator.backward(loss)
            run.measure(loss=loss, **terms)
        grad_norm = pt.clip_gradients(accelerator, online, options.max_grad_norm)
        if run.all_finite(grad_norm=grad_norm):  # on every process, or else all skip the update
            pt.set_learning_rate(optimizer, learning_rate(step), options.learning_rate)
            optimizer.step()
            update_ema(target, online, decay=ema_decay(step))
        else:
            state.roll_back()
        optimizer.zero_grad()

        run.log(step, learning_rate=learning_rate(step))
        if run.should_save(step):  # it keeps the newest --save_total_limit checkpoints
            run.save_checkpoint(step, export, state.save)
        if run.should_evaluate(step):
            evaluate(step)
    run.finish(export)


if __name__ == "__main__":
    OPTIONS = parse_options(Options, description=__doc__)
    with pt.launch(OPTIONS, __file__) as (accelerator, run):
        train(OPTIONS, accelerator, run)

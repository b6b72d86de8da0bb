"""BYOL on a new kind of data: noisy signals from a plain torch Dataset. Labels are only scored.

    python scripts/examples/minimal_signals.py --output_dir runs/signals

Run the same command again to resume. Under `accelerate launch`, it runs on several processes.
"""

import copy
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate import Accelerator
from safetensors.torch import save_file
from torch import Tensor, nn

from byolkit import Evaluator, byol_loss, update_ema
from byolkit.core import pt
from byolkit.core.options import AdamOptions, LoaderOptions, option, parse_options
from byolkit.core.runs import Run, learning_rate_schedule

Batch = tuple[Tensor, Tensor, Tensor]  # two views, each (batch, 1, time), and the labels


@dataclass(frozen=True)
class Options(AdamOptions, LoaderOptions):
    """BYOL on signals."""

    ema_decay: float = option(0.95, "How slowly the target follows.", at_least=0, at_most=1)
    learning_rate: float = 3e-3


class Signals(torch.utils.data.Dataset[Batch]):
    """Sine waves of eight frequencies. Put your own data and augmentations here."""

    def __init__(self, count: int) -> None:
        self.labels = torch.arange(count) % 8
        self.waves = torch.sin(0.1 * (self.labels[:, None] + 2) * torch.arange(256))

    def __len__(self) -> int:
        return len(self.waves)

    def __getitem__(self, index: int) -> Batch:
        return self.view(index), self.view(index), self.labels[index]

    def view(self, index: int) -> Tensor:
        """A random crop with noise. The loader seeds torch for each example, so this resumes."""
        start = int(torch.randint(128, ()))
        return self.waves[None, index, start : start + 128] + 1.5 * torch.randn(128)


def knn_accuracy(outputs: dict[str, Tensor]) -> dict[str, float]:
    distances = torch.cdist(outputs["features"], outputs["features"]).fill_diagonal_(torch.inf)
    is_right = outputs["labels"][distances.argmin(1)] == outputs["labels"]
    return {"accuracy": is_right.float().mean().item()}


def train(options: Options, accelerator: Accelerator, run: Run) -> None:
    encoder = nn.Sequential(nn.Conv1d(1, 32, 33), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    projector = pt.mlp_head(32, 128, 32, norm="batch")
    predictor = pt.mlp_head(32, 128, 32, norm="batch")
    model = nn.Sequential(encoder, projector, predictor).to(accelerator.device)
    pt.sync_batch_norm(model, accelerator, options.per_device_train_batch_size)
    target = copy.deepcopy(model[:2]).requires_grad_(False)
    online, optimizer = accelerator.prepare(model, pt.adamw(model, options))
    state = pt.TrainingState(accelerator, online=online, target=target, optimizer=optimizer)
    state.load(run.checkpoint)

    training = Signals(options.max_train_samples or 2048)
    held_out = Signals(options.max_eval_samples or 256)
    loader = pt.StepLoader(training, pt.collate, options, accelerator)
    batch_size = options.per_device_eval_batch_size
    eval_loader = pt.evaluation_loader(held_out, pt.collate, accelerator, batch_size=batch_size)
    evaluator = Evaluator(eval_loader, compute_metrics=knn_accuracy, accelerator=accelerator)

    def predict(encoder: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return {"features": encoder(batch[0]), "labels": batch[2]}

    def export(folder: Path) -> None:
        save_file(encoder.state_dict(), folder / "model.safetensors")

    def evaluate(step: int) -> None:
        if run.log_evaluation(step, evaluator.evaluate(encoder, predict)):
            run.save_best(export)

    run.start(loader)
    learning_rate = learning_rate_schedule(options, run.total_steps)
    if run.should_evaluate(run.step):
        evaluate(run.step)
    for step, batches in run.steps(loader):
        state.snapshot()
        for first, second, _ in pt.accumulate(batches, online):
            # Each view's prediction is compared with the target's projection of the other view.
            predictions = online(torch.cat([first, second]))
            with accelerator.autocast():
                projections = target(torch.cat([second, first]))
            loss = byol_loss(predictions, projections) / len(batches)
            accelerator.backward(loss)
            run.measure(loss=loss)
        grad_norm = pt.clip_gradients(accelerator, online, options.max_grad_norm)
        if run.all_finite(grad_norm=grad_norm):
            pt.set_learning_rate(optimizer, learning_rate(step), options.learning_rate)
            optimizer.step()
            update_ema(target, online, decay=options.ema_decay)
        else:
            state.roll_back()
        optimizer.zero_grad()

        run.log(step, learning_rate=learning_rate(step))
        if run.should_save(step):
            run.save_checkpoint(step, export, state.save)
        if run.should_evaluate(step):
            evaluate(step)
    run.finish(export)


if __name__ == "__main__":
    OPTIONS = parse_options(Options, description=__doc__)
    with pt.launch(OPTIONS, __file__) as (accelerator, run):
        train(OPTIONS, accelerator, run)

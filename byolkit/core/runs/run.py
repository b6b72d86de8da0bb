"""The run as a script sees it: which step it is, and what is due at it.

It holds no model, optimizer or evaluator, and it never saves or evaluates unless the script asks.
All processes call every method, in the same order.
"""

import signal
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Protocol, SupportsFloat, TypeVar

import numpy as np
from numpy.typing import NDArray

from byolkit.core.console import format_number, say
from byolkit.core.data.examples import Stream, training_fingerprints
from byolkit.core.data.order import DataOrder
from byolkit.core.data.randomness import Purpose, mix
from byolkit.core.errors import UserError
from byolkit.core.options import RunOptions
from byolkit.core.runs import summary as summaries
from byolkit.core.runs.checkpoints import Writer
from byolkit.core.runs.folder import RunFolder, choose_folder
from byolkit.core.runs.lifetime import (
    EarlyExit,
    Stopped,
    StopRequest,
    refuse_unconnected_tasks,
    resume_command,
)
from byolkit.core.runs.log import RunLog, Tracer, traced
from byolkit.core.runs.meter import Meter
from byolkit.core.runs.monitor import Monitor
from byolkit.core.runs.processes import Processes
from byolkit.core.runs.resuming import check_data
from byolkit.core.runs.summary import Conclusion

Batches = TypeVar("Batches", covariant=True)


class StepSource(Protocol[Batches]):
    """A loader that can begin at any step."""

    order: DataOrder

    def after(self, steps_done: int) -> Iterable[tuple[int, float, Batches]]:
        """The step, its epoch and its micro-batches, for each later step."""


class Run:
    """One training run. `launch` makes it.

    Attributes:
        folder: Where it writes.
        checkpoint: The checkpoint that it resumes from, or None.
        total_steps: The number of steps in all, known once `start` has been called.
    """

    def __init__(
        self, options: RunOptions, script: Path, processes: Processes, tracer: Tracer
    ) -> None:
        refuse_unconnected_tasks(processes.count)
        self.options = options
        self.processes = processes
        self.folder = processes.on_main(lambda: choose_folder(options.output_dir, script))
        self._files = RunFolder(self.folder, script, options)
        self.checkpoint, self._progress = processes.on_main(self._files.open)
        if self.checkpoint and not self.checkpoint.is_dir():
            raise UserError(f"this machine cannot see {self.checkpoint}. All must share it.")
        self.total_steps = self.step

        self._tracer = tracer
        self._meter = Meter(self._progress, processes)
        self._monitor = Monitor([])
        self._order: DataOrder | None = None
        self._log: RunLog | None = None  # on the main process
        self._conclusion = Conclusion("")

        self._resumed_at = self.step
        self._owes_evaluation = self._progress.evaluation_due
        self._evaluated_at = self.step
        self._scores: dict[str, float] = {}  # of that evaluation
        self._checked_at = self.step  # the last step in which `all_finite` was called
        self._epoch = 0.0
        self._data_seconds = 0.0
        self._step_began = self._last_save = time.monotonic()

        self._stop_request = StopRequest()
        self._is_stopping = False
        self._save_is_overdue = False

    @property
    def step(self) -> int:
        """The current step, counted from 1. Before the loop, the number of steps done."""
        return self._progress.step

    @property
    def first_evaluation(self) -> Mapping[str, float]:
        """The metrics before any training."""
        return self._progress.first_evaluation

    def start(
        self,
        loader: StepSource[object],
        *,
        summary: Mapping[str, str] | None = None,
        evaluation_data: str = "",
        checkpoint_bytes: int = 0,
        default_metric: str | None = None,
        options: RunOptions | None = None,
        fingerprints: Mapping[str, str] | None = None,
    ) -> None:
        """Check that the run can go on, and only then write to its folder.

        A run that has already finished says so, and ends the program.

        Args:
            loader: The training data.
            summary: Lines to show above those about the devices and the steps.
            evaluation_data: A fingerprint of the evaluation data. A resume must have the same.
            checkpoint_bytes: The size of a checkpoint, to warn if the disk is too small.
            default_metric: What `best/` follows if the options name no metric. The run's folder
                then stands for `best/`, so this must really tell a better model.
            options: The options after `fill`, so that the run stores the values that it uses.
            fingerprints: Those of any other inputs that a resume must have the same, by name.
        """
        order = self._order = loader.order
        options = self.options = self._files.options = options or self.options
        on_main = self.processes.on_main
        hardware = self.processes.describe()
        lines = {**(summary or {}), **hardware}
        if not options.do_train:
            if self.checkpoint:
                lines["evaluating"] = str(self.checkpoint)
            summaries.show_lines(lines)
            return

        self.total_steps = order.total_steps
        data = training_fingerprints(order.examples)
        data |= {"evaluation": evaluation_data, **(fingerprints or {})}
        if self.checkpoint:
            check_data(self.checkpoint, self._progress, order, data)
        self._progress.global_batch = order.global_batch
        self._progress.data = data
        if on_main(lambda: self._files.has_finished(self.total_steps)):
            say(f"This run has finished; its results are in {self.folder}. Nothing was changed.")
            raise EarlyExit(0)

        lines |= summaries.describe_steps(order, self.checkpoint)
        kept = options.save_total_limit
        lines |= summaries.describe_disk(self.folder, checkpoint_bytes, kept, self.step)
        summaries.show_lines(lines)
        default_metrics = [default_metric] if default_metric else []
        self._monitor = Monitor(options.metric_for_best_model or default_metrics)
        keeps_best = self._monitor.leading is not None
        best = on_main(lambda: self._files.begin(hardware, keeps_best=keeps_best))
        self._monitor.resume(self._progress.best, best)
        on_main(self._open_log)
        if isinstance(order.examples, Stream) and self.step:
            say(f"Replaying the stream up to step {self.step}.")

    def steps(self, loader: StepSource[Batches]) -> Iterator[tuple[int, Batches]]:
        """Yield each step and its micro-batches, from where the last launch stopped.

        The global random generators are seeded for each step before it is yielded. Ctrl-C, SIGTERM
        and SIGUSR1 wait for the step's end, and then come as a KeyboardInterrupt.
        """
        if self._order is None:
            raise UserError("the script must call run.start before run.steps.")
        if self.step == self.total_steps:
            return
        self._stop_request.listen()
        self._last_save = self._step_began = time.monotonic()
        steps = loader.after(self.step)
        if self.options.profile and self.processes.rank == 0:
            steps = traced(steps, self.total_steps - self.step, self._tracer, self.folder)
        for step, epoch, batches in steps:
            self._data_seconds = time.monotonic() - self._step_began
            self._epoch = epoch
            self._progress.step = step
            self._progress.evaluation_due = self._evaluates_at(step)
            self._seed(Purpose.STEP, step)
            yield step, batches
            if self._checked_at != step:  # without it, nothing would hear Ctrl-C
                raise UserError("the script must call run.all_finite in every step.")
            if self._is_stopping:
                command = resume_command(self.folder, names_folder=bool(self.options.output_dir))
                say(f"Stopped after step {step}. To resume:\n  {command}")
                raise Stopped(self._stop_request.signal or signal.SIGTERM)
            self._step_began = time.monotonic()
        self._stop_request.close()

    def measure(self, **values: SupportsFloat) -> None:
        """Record numbers of this step, to be logged. Tensors stay on their device.

        Each is averaged over the step's calls and over the processes. Only `loss` is added up over
        the calls, as the micro-batches' gradients are.
        """
        for name, value in values.items():
            self._meter.record(name, value, is_part=name == "loss")

    def add_up(self, **parts: SupportsFloat) -> None:
        """As `measure`, for a micro-batch's parts of the step's totals, such as a loss term."""
        for name, part in parts.items():
            self._meter.record(name, part, is_part=True)

    def all_finite(self, **values: SupportsFloat) -> bool:
        """Whether to update: true if `loss` and `grad_norm` are finite on every process.

        It takes `values` as `measure` does, and all-reduces the step's numbers. That is the step's
        only wait for the device.
        """
        self._checked_at = self.step
        self.measure(**values)
        # Each process notices a signal and the time by itself. One is enough to decide for all.
        is_overdue = 0 < 60 * self.options.save_minutes <= time.monotonic() - self._last_save
        numbers, (stop, save) = self._meter.all_reduce([self._stop_request.signal, is_overdue])
        self._is_stopping = stop > 0
        self._save_is_overdue = save > 0
        return self._meter.count_step(numbers, self.total_steps)

    def log(self, step: int, **settings: float) -> None:
        """End the step's timing. A logged step shows `settings`, and means since the last one."""
        seconds = time.monotonic() - self._step_began
        self._meter.add_to_means({"step_seconds": seconds, "data_seconds": self._data_seconds})
        is_logged = step == 1 or self._is_due(step, self.options.logging_steps)
        means = self._meter.take_means() if is_logged else None
        if self._log:
            self._log.advance()
            if means:
                self._log.step(step, {"epoch": self._epoch, **settings}, means)

    def log_image(self, step: int, name: str, pixels: NDArray[np.uint8]) -> None:
        """Show an array of shape (height, width, 3) in TensorBoard."""
        if self._log and self._log.board:
            self._log.board.image(step, name, pixels)

    def should_save(self, step: int) -> bool:
        """True every `--save_steps` and `--save_minutes`, at the end, and before a stop."""
        is_due = self._is_due(step, self.options.save_steps)
        return is_due or self._save_is_overdue or self._is_stopping

    def save_checkpoint(self, step: int, *writers: Writer) -> None:
        """Write `checkpoint-N/` whole, through `writers`, and only then remove old ones."""
        if self._log:
            writers = (self._log.sync, *writers)
        self.processes.on_main(lambda: self._files.save_checkpoint(step, writers))
        self._last_save = time.monotonic()

    def should_evaluate(self, step: int) -> bool:
        """Whether an evaluation is due. If so, the global random generators are seeded for it.

        Ask before the loop too: step 0 is due, as is an evaluation that a stop put off.
        """
        is_due = self._evaluates_at(step) and not self._is_stopping
        if is_due:
            self._seed(Purpose.EVALUATION, step)
        return is_due

    def log_evaluation(
        self, step: int, metrics: Mapping[str, float], *, may_be_best: bool = True
    ) -> bool:
        """Record an evaluation. True if `best/` should be this model."""
        self._evaluated_at = step
        self._scores = dict(metrics)
        if not self.options.do_train:
            return False
        is_best = self._monitor.improved({**metrics, "eval_step": step}, step, may_lead=may_be_best)
        if step == 0:
            self._progress.first_evaluation = dict(metrics)
        if self._log:
            self._log.evaluation(step, metrics)
        return is_best

    def save_best(self, export: Writer, *, is_judge: bool = True) -> None:
        """Write `best/`. Unless the metric `is_judge`, the run still stands for its final model."""
        metric = self._monitor.leading or ""
        facts = {"metric": metric, "value": self._monitor.records[metric][0], "is_judge": is_judge}
        self.processes.on_main(lambda: self._files.save_model("best", [export], **facts))

    def conclude(self, conclusion: Conclusion) -> None:
        """Say what the scores mean, for `finish` to show and store."""
        self._conclusion = conclusion

    def report(self) -> tuple[dict[str, object], dict[str, float]]:
        """For a model's card: facts about it, and its scores if this step has been evaluated."""
        scores = self._scores if self._evaluated_at == self.step else {}
        facts: dict[str, object] = {"Steps": f"{self.step:,} of {self.total_steps:,}"}
        for name, value in scores.items():
            before = format_number(self.first_evaluation.get(name))
            facts[name] = f"{format_number(value)} (before training: {before})"
        conclusion = self._conclusion
        result = conclusion.verdict and f"{conclusion.sentence} {conclusion.note}"
        facts["Result"] = conclusion.failure or result
        return facts, scores

    def finish(self, *writers: Writer, **more_results: float) -> None:
        """Write `model/` and `results.json`, and show how the model changed.

        If the conclusion names a failure, this ends by raising it as a UserError.
        """
        scores = self._scores | more_results
        if self.options.do_train:
            paragraphs = self._finish_training(writers, scores)
        else:
            paragraphs = self._finish_evaluation(scores)
        self.close()
        say("\n" + "\n\n".join(filter(None, paragraphs)))
        if self._conclusion.failure:
            raise UserError(self._conclusion.failure)

    def close(self) -> None:
        self._stop_request.close()
        if self._log:
            self._log.close()
        self._log = None
        self._files.close()

    def _finish_training(self, writers: tuple[Writer, ...], scores: dict[str, float]) -> list[str]:
        conclusion = self._conclusion
        results = {
            "step": self.step,
            **scores,
            **self._meter.results(),
            **self._monitor.results(),
            **conclusion.results(),
        }
        stands_for = self.processes.on_main(lambda: self._files.finish(writers, results))
        return [
            *conclusion.paragraphs(self.first_evaluation, scores, self._monitor),
            summaries.describe_outcome(self.folder, stands_for, self._monitor, scores),
        ]

    def _finish_evaluation(self, scores: dict[str, float]) -> list[str]:
        conclusion = self._conclusion
        if compared := conclusion.reevaluation:
            export = compared.export_base_model if conclusion.verdict == "worse" else None
            self.processes.on_main(lambda: self._files.record_reevaluation(compared.model, export))
        results = {"step": self.step, **scores, **conclusion.results()}
        written = self.processes.on_main(lambda: self._files.save_evaluation(results))
        paragraphs = conclusion.paragraphs(conclusion.before, scores, self._monitor)
        return [*paragraphs, f"Written to {written}"]

    def _open_log(self) -> None:
        options = self.options
        self._log = RunLog(
            self.folder, self.step, self.total_steps, options.report_to, asdict(options)
        )

    def _seed(self, purpose: Purpose, step: int) -> None:
        self.processes.seed(int(mix(purpose, self.options.seed, step, self.processes.rank)[0]))

    def _evaluates_at(self, step: int) -> bool:
        """A checkpoint is written before its step's evaluation, and notes that it owes one."""
        if step == self._resumed_at:
            return self._owes_evaluation or step == self.total_steps
        return step == 0 or self._is_due(step, self.options.eval_steps)

    def _is_due(self, step: int, every: int | None) -> bool:
        """Without `every`, that is at the end of each epoch. The last step is always due."""
        if every is None and self._order:
            every = self._order.steps_per_epoch
        return step == self.total_steps or (every is not None and step % every == 0)

"""Faults that the user can mend: one message on stderr, status 2, no traceback."""

import difflib
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from byolkit.core.console import process_rank, write_lines
from byolkit.core.launcher import dismiss_launcher

MEMORY_ADVICE = (
    "Halve --per_device_train_batch_size and double --gradient_accumulation_steps, which a resume "
    "accepts. Also try a lower --per_device_eval_batch_size, or mixed precision."
)
NOT_FINITE = (
    "the weights are no longer finite, so they were not saved; earlier checkpoints are sound. "
    "Start again with a lower --learning_rate."
)
MISFIT_ADVICE = "Use the script, options and data that the run began with, or a new --output_dir."

# Long enough for the launcher to notice that the main process has ended, and to end the others.
_SECONDS_FOR_MAIN_TO_REPORT = 10


class UserError(Exception):
    """A fault in options, data or environment. The message names the place, cause and cure."""


class Interrupted(KeyboardInterrupt):
    """A signal to stop, which may be another than Ctrl-C's."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


@contextmanager
def plain_errors() -> Iterator[None]:
    """End the program without a traceback: status 2 for a UserError, 128 + N for signal N."""
    try:
        yield
    except UserError as error:
        if process_rank(local=True) != 0:
            # All processes usually meet the same fault. This one speaks only if it is alone.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(_SECONDS_FOR_MAIN_TO_REPORT)
        write_lines([f"error: {error}"], sys.stderr)
        dismiss_launcher()
        raise SystemExit(2) from None
    except Interrupted as stop:
        if stop.signal_number == signal.SIGUSR1:  # any other has reached the launcher too
            dismiss_launcher()
        raise SystemExit(128 + stop.signal_number) from None
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None


@contextmanager
def refusing(fault: str, cure: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn another library's error of these `kinds`, by default of any kind, into a UserError."""
    caught = kinds or (Exception,)
    try:
        yield
    except UserError:
        raise
    except caught as error:
        gist = first_line(error.__cause__ or error).partition(". ")[0]
        raise UserError(f"{fault} ({gist}). {cure}") from None


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """The sentence " Did you mean x?" if one of `known` is close to `word`, else nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {prefix}{close[0]}?" if close else ""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, short enough to quote in ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(". ") if lines else type(error).__name__

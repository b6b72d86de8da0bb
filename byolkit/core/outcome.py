"""Which model a finished run stands for. The run decides once, and records it in results.json."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from byolkit.core.manifests import DamagedError, Manifest, read_any_manifest

ENVIRONMENT = "environment.json"  # marks a folder as a run's
RESULTS = "results.json"  # marks the run as finished
BASE_MODEL_FOLDER = "untouched"  # the base model, if a later evaluation found that better

# Up to 0.2, best/ could follow these where there were no labels, and its manifest had no
# `is_judge`. A good encoder may score worse on them than its base model does.
_UNRELIABLE_METRICS = ("eval_byol_loss", "eval_mlm_loss", "eval_view_accuracy", "eval_step")


class Outcome(NamedTuple):
    folder: str | None  # "best" or "model"; None if the run has no usable model
    failure: str  # why the final model is useless, if it is


def read_environment(run: Path) -> dict[str, object]:
    """What the run's last launch recorded. Empty if the file is missing or damaged."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((run / ENVIRONMENT).read_bytes()))
    return {}


def best_manifest(run: Path) -> Manifest:
    """Empty if the run has no `best/`, or a damaged one."""
    with suppress(DamagedError):
        return read_any_manifest(run / "best")
    return {}


def decide_outcome(run: Path, results: Mapping[str, object]) -> str | None:
    """The folder that a run with these final `results` stands for, if any."""
    best = best_manifest(run)
    metric = best.get("metric")
    is_earlier = bool(metric) and best.get("step") != results.get("step")
    is_judge = best.get("is_judge", metric not in _UNRELIABLE_METRICS)
    is_worse = results.get("verdict") == "worse"
    if results.get("failure"):
        return "best" if is_earlier and is_judge else None
    if is_worse and not best:  # a rewind took it away
        return None
    if not (is_earlier and is_judge):
        return "model"
    is_tie = best["value"] == results.get(str(metric)) and not is_worse
    return "model" if is_tie else "best"


def read_outcome(run: Path) -> Outcome:
    """What the run recorded. Up to 0.3 it recorded nothing, so the decision is made now."""
    results = {}
    with suppress(OSError, ValueError):
        results = json.loads((run / RESULTS).read_bytes())
    folder = results["stands_for"] if "stands_for" in results else decide_outcome(run, results)
    return Outcome(folder, results.get("failure", ""))

"""Labels that are probably mistakes: a classifier that has not seen the row disagrees."""

from typing import NamedTuple

import numpy as np

from byolkit.embedding.calibration import Calibrated
from byolkit.embedding.labelled import CLASS_NAME, LabelledVectors

_LEAST_ODDS = 3.0  # against the user's label
_LEAST_ODDS_OF_MANY = 20.0  # with several labels a row, each has its own opportunity to look wrong
_FEWEST_SHOWN = 10
_MOST_SHOWN = 30
_FRACTION_SHOWN = 0.05  # about the usual rate of labelling mistakes


class Suspect(NamedTuple):
    row: int  # among the labelled rows
    label: str  # as the user gave it
    guess: str
    score: float  # of the guess


def suspect_labels(labelled: LabelledVectors, fitted: Calibrated) -> list[Suspect]:
    """The likeliest mistake first. Rows that are merely hard are among them."""
    scores = fitted.held_out.astype(float)
    truth = labelled.truth
    tiny = np.finfo(np.float32).tiny
    if labelled.multi_label:
        guesses = fitted.classifier.decide(fitted.held_out)
        # A label that is missed is common, so only a confident one that the user left out counts.
        guess_scores = np.where(truth, 0, scores).max(1)
        odds = guess_scores / (1 - guess_scores + tiny) / _LEAST_ODDS_OF_MANY
    else:
        guesses = fitted.classifier.decide(fitted.held_out, 0)
        guess_scores = scores.max(1)
        # A slip leaves its own class no probability at all. A hard row has it as the runner-up.
        label_scores = np.where(truth.any(1), (scores * truth).sum(1), 1 - scores.sum(1))
        odds = guess_scores / (label_scores.clip(0) + tiny) / _LEAST_ODDS

    is_suspect = (odds > 1) & labelled.is_learnable & (labelled.purposes != CLASS_NAME)
    is_suspect &= guess_scores >= fitted.classifier.threshold  # else it looks like no class at all
    ranked = [row for row in np.argsort(-odds, kind="stable").tolist() if is_suspect[row]]
    most = np.clip(int(_FRACTION_SHOWN * len(labelled)), _FEWEST_SHOWN, _MOST_SHOWN)
    return [
        Suspect(row, labelled.cell(truth[row]), labelled.cell(guesses[row]), guess_scores[row])
        for row in ranked[:most]
    ]

"""Which BYOL a text command means: towards neighbours, or between two views."""

from collections.abc import Iterable
from typing import Any

from byolkit.errors import UserError
from byolkit.options.evaluating import options_for_evaluating, options_for_resuming

_OF_TWO_VIEWS = {"byol_weight", "contrastive_weight", "contrastive_temperature", "projection_size"}
_OF_TWO_VIEWS |= {"head_hidden_size", "head_norm", "head_learning_rate"}
_IN_EVERY_STORED_CONFIG = _OF_TWO_VIEWS | {"pooling", "max_seq_length", "adam_epsilon"}
_FROM_THE_MODEL = {"mlm_weight", "pooling", "max_seq_length", "prompt", "metric_for_best_model"}
_SCORED_TO_CHECK_HEALTH = 128


def method_fallbacks(options: Any, suited: Iterable[str]) -> dict[str, Any]:
    """Keeps commands, configs and checkpoints on the method that they have always had.

    `suited` names the options whose defaults follow the model or the data. A resumed run keeps
    their values, whatever those defaults have become.
    """
    stored = options_for_resuming(options) if options.do_train else options_for_evaluating(options)
    named = options.settled | stored.keys()
    fallbacks: dict[str, Any] = {}
    if named & _OF_TWO_VIEWS:
        fallbacks["num_neighbors"] = 0
    if named >= _IN_EVERY_STORED_CONFIG:  # those of format 1 lack these keys
        fallbacks |= {"mlm_weight": 1.0, "prompt": ""}
    if options.do_train and stored and options.labels_file and not stored.get("labels_file"):
        raise UserError(
            "this run began without --labels_file, so it has no score from before training. Leave "
            "it out, and then score both the start and the result with --do_train false."
        )
    if options.do_train:
        kept = {*suited, *_FROM_THE_MODEL, "num_neighbors"}
        return fallbacks | {name: value for name, value in stored.items() if name in kept}
    if not stored:  # a plain model has no target, and so no neighbours
        fallbacks["num_neighbors"] = 0
        if options.labels_file:
            fallbacks |= {"byol_weight": 0.0, "max_eval_samples": _SCORED_TO_CHECK_HEALTH}
    return fallbacks | stored

"""A stored run's config.yaml, as this release would have written it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from byolkit.core.manifests import read_manifest

CONFIG_VERSION = 3


def migrate_config(values: Mapping[str, Any]) -> dict[str, Any]:
    """An option that a release lacked gets the value that does what that release did.

    Values are as written in the file. Before version 3 a config did not name its version or its
    script, so an option that only one script has tells which wrote it.
    """
    if "format_version" in values:
        return {name: value for name, value in values.items() if name != "format_version"}
    if "report_to" in values:
        known = [name for name in values["report_to"] if name in ("tensorboard", "wandb")]
        values = {**values, "report_to": known}
    if "mlm_probability" in values:
        return _text(values)
    if "crop_min_area" in values:
        return _image(values)
    if "token_dim" in values:
        return _coil(values)
    return dict(values)


def _text(values: Mapping[str, Any]) -> dict[str, Any]:
    """They also held the options of the method that was not in use."""
    values = {"prompt": "", "mlm_weight": "1", "num_neighbors": "0", **values}
    unused: tuple[str, ...]
    if float(values["num_neighbors"]) and float(values["byol_weight"]):
        unused, new = ("head_", "projection_"), {"freeze_tokens": "false"}
        new |= dict.fromkeys(["bank_smoothing", "pull_weight", "target_share"], "0")
    else:
        unused, new = ("bank_", "neighbor_", "crop_", "online_", "int8"), {"num_neighbors": "0"}
    return {name: value for name, value in values.items() if not name.startswith(unused)} | new


def _image(values: Mapping[str, Any]) -> dict[str, Any]:
    kept = {"pixel_range": ["0", "0"], "image_fit": "crop", "baseline": "same", **values}
    if values.get("pretrained", "true" if values.get("init_from") else "false") == "false":
        kept["recipe"] = "scratch"
    gone = {"pretrained"}
    # Options of a method that was not in use were passed over then, and are refused now.
    teacher, neighbors = values.get("teacher"), values.get("num_neighbors", "0") != "0"
    if teacher or neighbors:
        gone |= {"head_hidden_size", "projection_size"}
    gone |= {"ema_decay", "ema_schedule"} if teacher else {"teacher_image_size", "int8"}
    gone.add("predictor_rate_factor" if neighbors else "neighbor_temperature")
    if teacher:  # a run's folder meant its final model
        best, final = (Path(teacher, name).expanduser() for name in ("best", "model"))
        if read_manifest(best).get("step") != read_manifest(final).get("step"):
            kept["teacher"] = f"{teacher}/model"
    return {name: value for name, value in kept.items() if name not in gone}


def _coil(values: Mapping[str, Any]) -> dict[str, Any]:
    return {"query_prompt": "", "passage_prompt": "", "bm25_weight": "0", **values}

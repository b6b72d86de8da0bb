"""Configs of version 2 and earlier, as version 3 would have written them.

An option that a release lacked gets the value that does what that release did. Each job's options
call their function from `migrate_config`.
"""

from collections.abc import Mapping
from pathlib import Path

from byolkit.formats.manifests import read_manifest

WrittenConfig = Mapping[str, str | list[str] | None]


def upgrade_text_config(values: WrittenConfig) -> WrittenConfig:
    """These configs also held the options of the method that was not in use."""
    values = {"prompt": "", "mlm_weight": "1", "num_neighbors": "0", **values}
    if _is_nonzero(values["num_neighbors"]) and _is_nonzero(values["byol_weight"]):
        unused = ["head_", "projection_"]
        added = {
            "freeze_tokens": "false",
            "bank_smoothing": "0",
            "pull_weight": "0",
            "target_share": "0",
        }
    else:
        unused = ["bank_", "neighbor_", "crop_", "online_", "int8"]
        added = {"num_neighbors": "0"}
    kept = {name: value for name, value in values.items() if not name.startswith(tuple(unused))}
    return {**kept, **added}


def upgrade_image_config(values: WrittenConfig) -> WrittenConfig:
    """Options of a method that was not in use were ignored then, and are refused now."""
    upgraded = {"pixel_range": ["0", "0"], "image_fit": "crop", "baseline": "same", **values}
    was_pretrained = values.get("pretrained", "true" if values.get("init_from") else "false")
    if was_pretrained == "false":
        upgraded["recipe"] = "scratch"
    teacher = values.get("teacher")
    has_neighbors = values.get("num_neighbors", "0") != "0"

    unused = {"pretrained", "predictor_rate_factor" if has_neighbors else "neighbor_temperature"}
    if teacher or has_neighbors:
        unused |= {"head_hidden_size", "projection_size"}
    if teacher:
        unused |= {"ema_decay", "ema_schedule"}
        run = Path(str(teacher)).expanduser()
        # A run's folder meant its final model then.
        if read_manifest(run / "best").get("step") != read_manifest(run / "model").get("step"):
            upgraded["teacher"] = f"{teacher}/model"
    else:
        unused |= {"teacher_image_size", "int8"}
    return {name: value for name, value in upgraded.items() if name not in unused}


def upgrade_coil_config(values: WrittenConfig) -> WrittenConfig:
    return {"query_prompt": "", "passage_prompt": "", "bm25_weight": "0", **values}


def _is_nonzero(written: object) -> bool:
    return float(str(written)) != 0

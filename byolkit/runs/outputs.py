"""What a run leaves for others: model folders, and the results of an evaluation on its own."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from byolkit.atomic import unused_path, whole_folder, write_whole
from byolkit.runs.checkpoints import Writer
from byolkit.runs.log import strict_json
from byolkit.stamps import read_stamp, write_stamp


def write_model(folder: Path, writers: Sequence[Writer], **facts: Any) -> None:
    with whole_folder(folder) as staging:
        for write in writers:
            write(staging)
        write_stamp(staging, **{"kind": "model", **read_stamp(staging), **facts})


def write_evaluation(folder: Path, results: Mapping[str, Any]) -> Path:
    """In a folder that holds anything, results.json would mark a run as finished."""
    path = (
        unused_path(folder, "evaluation-{}.json")
        if any(folder.glob("*"))
        else folder / "results.json"
    )
    write_whole(path, strict_json(results, indent=2))
    return path

"""TensorBoard and Weights & Biases, for either framework."""

import io
import os
import time
import uuid
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from byolkit.core.atomic import disk_errors, write_whole
from byolkit.core.console import escaped
from byolkit.core.errors import refusing


class TensorBoard:
    """Each event is written at once, so a kill loses none and a full disk is reported here.

    TensorBoard's own writer would import TensorFlow, where that is installed.
    """

    def __init__(self, folder: Path, steps_done: int, options: Mapping[str, object]) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        self._path = folder / "tensorboard" / f"events.out.tfevents.{time.time():.6f}"
        self._write(0, file_version="brain.Event:2")
        # This makes TensorBoard drop what an earlier launch logged after the checkpoint.
        first_to_redo = steps_done + 1 if steps_done else 0
        self._write(first_to_redo, session_log=SessionLog(status=SessionLog.START))
        self._write(first_to_redo, summary=hparams_pb(_flat(options)))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        entries = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._write(step, summary={"value": entries})

    def image(self, step: int, name: str, pixels: NDArray[np.uint8]) -> None:
        """`pixels` has shape (height, width, 3)."""
        from PIL import Image

        png = io.BytesIO()
        Image.fromarray(pixels).save(png, "PNG")
        image = {
            "height": pixels.shape[0],
            "width": pixels.shape[1],
            "colorspace": 3,  # RGB
            "encoded_image_string": png.getvalue(),
        }
        self._write(step, summary={"value": [{"tag": name, "image": image}]})

    def _write(self, step: int, **content: object) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        event = Event(wall_time=time.time(), step=step, **content)
        with disk_errors(self._path):
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                RecordWriter(file).write(event.SerializeToString())


class Wandb:
    """A resumed run goes on in the same W&B run."""

    def __init__(self, folder: Path, steps_done: int, options: Mapping[str, object]) -> None:
        import wandb

        saved_id = folder / "wandb-id"
        if not (steps_done and saved_id.exists()):
            write_whole(saved_id, uuid.uuid4().hex[:12])
        with refusing("--report_to: wandb did not start", "Log in, or leave it out.", wandb.Error):
            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT") or "byolkit",
                config=dict(options),
                id=saved_id.read_text(),
                resume="allow",
                dir=str(folder),
            )

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log(dict(values), step=step)

    def close(self) -> None:
        self._run.finish()


def _flat(options: Mapping[str, object]) -> dict[str, bool | int | float | str]:
    """The options that are set, in the types that HParams take."""
    flat: dict[str, bool | int | float | str] = {}
    for name, value in options.items():
        if isinstance(value, tuple | list):
            flat[name] = escaped(" ".join(map(str, value)))
        elif value is not None:
            flat[name] = value if isinstance(value, bool | int | float) else escaped(str(value))
    return flat

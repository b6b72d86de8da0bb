"""Writes the archive of a release or format version: `python tests/formats/make_archive.py NAME`.

It holds toy data, a run of each script that stopped after two steps, an index, and what this
version made of them. An archive that was released is never written again.
"""

import contextlib
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

from safetensors.torch import save_file  # noqa: E402
from support import formats, workspace  # noqa: E402
from support.scripts import SCRIPTS, SEARCH, run_here  # noqa: E402

from byolkit.vision import build_backbone  # noqa: E402

archive = HERE.resolve() / f"{sys.argv[1]}.tar.xz"
with (
    tempfile.TemporaryDirectory() as scratch,
    tempfile.TemporaryDirectory() as cache,
    contextlib.chdir(scratch),
):
    os.environ["XDG_CACHE_HOME"] = cache
    Path("stored").mkdir()
    with contextlib.chdir("stored"):
        workspace.save_toy_data()
        # All but four channels start dead, and stay so, which lets the archive compress.
        backbone = build_backbone("small_cnn", 16)
        for weight in backbone.parameters():
            weight.data[4:] = 0
            if weight.ndim > 1:
                weight.data[:, 4:] = 0
        save_file(backbone.state_dict(), "backbone.safetensors")
        for name, (script, options) in workspace.jobs_here().items():
            options |= {"output_dir": name, "max_steps": 2, "save_total_limit": 0}
            if name == "image":
                options |= {"init_from": "backbone.safetensors", "optimizer": "lars"}
                options |= {"freeze_batch_norm": False, "backbone_rate_factor": 1}
            assert run_here(script, **options) == 0
            Path(name, script.name).unlink()
        index = {"model": "coil/model", "corpus_file": "beir/corpus.jsonl", "index_dir": "index"}
        assert run_here(SEARCH, "index", shard_size=25, **index) == 0
    shutil.copytree("stored", "used")
    with contextlib.chdir("used"):
        expected = {name: use(SCRIPTS) for name, use in formats.USES.items()}
    Path("stored/expected.json").write_text(json.dumps(expected))
    with tarfile.open(archive, "x:xz") as file:
        file.add("stored", ".")

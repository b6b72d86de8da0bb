"""`byolkit copy NAME`: a script and its configs, written into the current folder."""

import argparse
from pathlib import Path

from byolkit.core.atomic import write_whole
from byolkit.core.console import say
from byolkit.core.errors import UserError, plain_errors, suggestion

_CONFIG_PREFIXES = {
    "pretrain_roberta_byol": "text",
    "pretrain_image_byol": "image",
    "train_coil": "coil",
    "train_static": "static",
    "train_tf": "tf",
}


def main() -> None:
    package = Path(__file__).parents[1]
    bundled = package / "bundled" if (package / "bundled").is_dir() else package.parent  # a clone
    scripts = {path.stem: path for path in sorted((bundled / "scripts").glob("*.py"))}
    parser = argparse.ArgumentParser(prog="byolkit", description=__doc__)
    parser.add_argument("command", choices=["copy"])
    parser.add_argument("name", help=", ".join(scripts))
    name = parser.parse_args().name.removesuffix(".py")
    with plain_errors():
        if name not in scripts:
            hint = suggestion(name, scripts) or f" There are {', '.join(scripts)}."
            raise UserError(f"there is no script {name!r}.{hint}")
        configs = sorted((bundled / "configs").glob(f"{_CONFIG_PREFIXES.get(name)}_*.yaml"))
        copies = {Path(scripts[name].name): scripts[name]}
        copies |= {Path("configs", config.name): config for config in configs}
        for copy, original in copies.items():
            if copy.exists() or copy.is_symlink():
                say(f"kept {copy}, which was already there")
            else:
                write_whole(copy, original.read_text(encoding="utf-8"))
                say(f"wrote {copy}")

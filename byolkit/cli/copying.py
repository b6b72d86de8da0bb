"""`byolkit copy NAME`: a script and its configs, written into the current folder."""

from pathlib import Path

from byolkit.core.atomic import write_whole
from byolkit.core.console import say
from byolkit.core.errors import UserError, suggestion

_CONFIG_PREFIXES = {
    "pretrain_roberta_byol": "text",
    "pretrain_image_byol": "image",
    "train_coil": "coil",
    "train_tf": "tf",
}


def bundled_scripts() -> dict[str, Path]:
    """Every script and example, by its name."""
    return {path.stem: path for path in sorted((_bundle() / "scripts").rglob("*.py"))}


def copy_script(name: str) -> None:
    scripts = bundled_scripts()
    name = Path(name).name  # `examples/minimal_text` will do too
    if name not in scripts:
        hint = suggestion(name, scripts) or f" There are {', '.join(scripts)}."
        raise UserError(f"there is no script {name!r}.{hint}")
    copies = {Path(scripts[name].name): scripts[name]}
    if name in _CONFIG_PREFIXES:
        for config in sorted((_bundle() / "configs").glob(f"{_CONFIG_PREFIXES[name]}_*.yaml")):
            copies[Path("configs", config.name)] = config
    for copy, original in copies.items():
        if copy.exists() or copy.is_symlink():
            say(f"kept {copy}, which was already there")
        else:
            write_whole(copy, original.read_text(encoding="utf-8"))
            say(f"wrote {copy}")


def _bundle() -> Path:
    """The folder that holds scripts/ and configs/: inside an installed package, or a clone."""
    package = Path(__file__).parents[1]
    return package / "bundled" if (package / "bundled").is_dir() else package.parent

"""What only earlier releases' programs and stored files need. Their import paths are here."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "byolkit.atomic": ["byolkit.files.atomic"],
    "byolkit.cards": ["byolkit.files.cards"],
    "byolkit.copying": ["byolkit.files.copying"],
    "byolkit.errors": ["byolkit.console.errors"],
    "byolkit.hardware": ["byolkit.runs.hardware"],
    "byolkit.packing": ["byolkit.data.packing"],
    "byolkit.pt.byol": ["byolkit.losses", "byolkit.ema"],
    "byolkit.pt.evaluator": ["byolkit.evaluator"],
    "byolkit.randomness": ["byolkit.data.randomness"],
    "byolkit.runs.rotation": ["byolkit.checkpoints"],
    "byolkit.schedules": ["byolkit.runs.schedules"],
    "byolkit.stamps": ["byolkit.files.stamps"],
    "byolkit.tokenizing": ["byolkit.data.tokenizing"],
    "byolkit.vectors": ["byolkit.files.vectors"],
}


class _MovedModules:
    """Importing an old path gives a module with the names of its new homes."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for home in map(importlib.import_module, MOVED[module.__name__]):
            vars(module).update((n, v) for n, v in vars(home).items() if not n.startswith("__"))


sys.meta_path.insert(0, _MovedModules())

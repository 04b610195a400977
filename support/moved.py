"""kilnlm's modules by name: flat in a checkout, under `kilnlm.` when installed, and where a release had them."""

import importlib
import importlib.machinery
import sys
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parent.parent
PREFIX = __name__.removesuffix("support.moved")

# A module that was split names each of its parts.
MOVED = {
    "experiment.config_file": "settings.config_file settings.reading",
    "experiment.files": "support.files",
    "experiment.messages": "support.messages",
    "experiment.report_page": "report.page",
    "experiment.resolve": "settings.resolve",
    "experiment.results": "report.results",
    "experiment.scaling": "report.scaling",
    "experiment.settings": "settings.keys settings.checks",
    "experiment.values": "settings.values",
    "transfer.decoding": "inference.decoding",
    "transfer.scores": "inference.scores",
}


def own_module(name: str) -> ModuleType:
    return importlib.import_module(PREFIX + name)


class Aliases:
    """A finder and loader that gives an existing module a second name, so that no code runs twice."""

    @classmethod
    def find_spec(cls, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        short = name.removeprefix("kilnlm.")
        path = ROOT.joinpath(*short.split("."))
        flat = not PREFIX and name != short != "__main__" and (path.is_dir() or path.with_suffix(".py").exists())
        if flat or (short in MOVED and name.startswith(PREFIX)):
            return importlib.machinery.ModuleSpec(name, cls)  # type: ignore[arg-type]
        return None

    @staticmethod
    def create_module(_: object) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        short = module.__name__.removeprefix("kilnlm.")
        first, *others = map(own_module, MOVED.get(short, short).split())
        if not others:
            sys.modules[module.__name__] = first
        for part in (*others, first):
            vars(module).update({name: value for name, value in vars(part).items() if not name.startswith("__")})


def install() -> None:
    if Aliases not in sys.meta_path:  # type: ignore[comparison-overlap,unused-ignore]
        sys.meta_path.insert(0, Aliases)

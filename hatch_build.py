"""The build hook that chooses a wheel's files.

In a checkout the six main files are top-level modules. A wheel holds them inside kilnlm/, with the imports of them
rewritten, so that site-packages gains no `data`, `models` or `train`. The presets and SLURM scripts go there too.
"""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

MAIN_MODULES = ("train", "engine", "models", "data", "checkpoint_utils", "torch_utils")
FROM_MAIN = re.compile(rf"^( *from )({'|'.join(MAIN_MODULES)})\b", re.MULTILINE)
IMPORT_MAIN = re.compile(rf"^( *)(import (?:{'|'.join(MAIN_MODULES)}))\b", re.MULTILINE)


class NestMainModules(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        root, self.scratch = Path(self.root), tempfile.TemporaryDirectory()
        sources = [root / f"{name}.py" for name in MAIN_MODULES]
        sources += [*root.glob("kilnlm/**/*.py"), *root.glob("config/*.*"), *root.glob("slurm/*.*")]
        for source in sources:
            name = "kilnlm/" + source.relative_to(root).as_posix().removeprefix("kilnlm/")
            text = source.read_text("utf-8")
            if source.suffix == ".py":
                text = FROM_MAIN.sub(r"\1kilnlm.\2", text)
                text = IMPORT_MAIN.sub(r"\1from kilnlm \2", text)
            copy = Path(self.scratch.name, name)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(text, "utf-8")
            build_data["force_include"][str(copy)] = name

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if version != "editable":
            self.scratch.cleanup()

"""The checkout is flat. A wheel nests it under kilnlm/, so that site-packages gains no `data`, `models` or `train`."""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Nest(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        root, self.scratch = Path(self.root), tempfile.TemporaryDirectory()
        modules = [path for path in root.glob("*.py") if path.name != "hatch_build.py"]
        packages = [path.parent for path in root.glob("*/__init__.py")]
        ours = re.compile(rf"^( *from )((?:{'|'.join(path.stem for path in modules + packages)})\b)", re.MULTILINE)
        folders = [*packages, root / "config", root / "slurm"]
        for path in (*modules, *(path for folder in folders for path in folder.glob("*.*"))):
            name = "__init__.py" if path.name == "kilnlm.py" else path.relative_to(root).as_posix()
            text, copy = path.read_text("utf-8"), Path(self.scratch.name, name)
            copy.parent.mkdir(exist_ok=True)
            copy.write_text(ours.sub(r"\1kilnlm.\2", text) if path.suffix == ".py" else text, "utf-8")
            build_data["force_include"][str(copy)] = f"kilnlm/{name}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if version != "editable":
            self.scratch.cleanup()

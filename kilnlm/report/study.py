"""study.json, in which `kilnlm compare` says which variant and size each of its runs belongs to."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kilnlm.messages import UserError

STUDY_FILE = "study.json"
BASELINE = "baseline"  # the name of a study's baseline variant


@dataclass(frozen=True)
class Study:
    tune: list[str]
    folders: dict[Path, dict[str, Any]]  # the `variant` and `size` of the runs in or below each

    def place(self, run: Path) -> dict[str, Any]:
        """A run's variant and size, or nothing if it is not part of the study."""
        return next((self.folders[folder] for folder in (run, *run.parents) if folder in self.folders), {})


def read_study(root: Path) -> Study | None:
    path = root / STUDY_FILE
    if not path.is_file():
        return None
    try:
        content = json.loads(path.read_bytes())
        folders = {
            root / name: {"variant": str(place["variant"]), "size": int(place["size"])}
            for name, place in content["folders"].items()
        }
        return Study([str(key) for key in content["tune"]], folders)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error!r}): run `kilnlm compare` again, or delete the file") from None

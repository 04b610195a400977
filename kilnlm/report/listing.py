"""study.json, in which `kilnlm compare` lists the runs that count and says what became of each variant."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NotRequired

from typing_extensions import TypedDict

from kilnlm import files
from kilnlm.messages import UserError

STUDY_FILE, STUDY_VERSION = "study.json", 2
BASELINE = "baseline"  # the name of a study's baseline variant


class Place(TypedDict):
    variant: str
    size: int
    held_out: NotRequired[bool]  # whether its seed had no part in tuning
    false_alarms: NotRequired[float]


@dataclass(frozen=True)
class Listing:
    tune: list[str] = field(default_factory=list)
    folders: dict[str, Place] = field(default_factory=dict)  # by the path below the study's folder
    metric: str = "valid/loss"
    command: str = ""
    stopped: dict[str, str] = field(default_factory=dict)  # why a variant went to no larger size
    failures: dict[str, str] = field(default_factory=dict)
    # For each comparison that has ever been judged, the numbers of seeds at which it was first planned to look.
    first_looks: dict[str, list[int]] = field(default_factory=dict)

    def place(self, run: Path) -> Place | None:
        """That of a run in or below one of the folders. Its path is relative to the study's folder."""
        return next(filter(None, (self.folders.get(folder.as_posix()) for folder in (run, *run.parents))), None)

    def write(self, root: Path) -> None:
        files.write_json(root / STUDY_FILE, {"format_version": STUDY_VERSION} | asdict(self))


def read_listing(root: Path) -> Listing | None:
    path = root / STUDY_FILE
    try:
        return files.check_schema(files.read_json(path, STUDY_VERSION), Listing, STUDY_FILE, strict=False)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}): delete it, and run `kilnlm compare` again") from None

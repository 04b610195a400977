"""A sweep's manifest, sweep.json: the settings that each job number stands for. No number is ever reused."""

from dataclasses import dataclass, field
from pathlib import Path

from typing_extensions import TypedDict

from kilnlm import files
from kilnlm.files import Lease
from kilnlm.messages import UserError
from kilnlm.run_folder import LOCKS, MANIFEST, job_folders, read_summary
from kilnlm.settings import Values

MANIFEST_VERSION = 1


class StoredManifest(TypedDict):
    axes: list[str]
    current: list[int]
    shared: Values
    jobs: dict[str, Values]


@dataclass(frozen=True)
class Manifest:
    jobs: dict[int, Values] = field(default_factory=dict)  # Every job so far, with its settings as written.
    current: list[int] = field(default_factory=list)  # The jobs of the sweep as it was last started.
    axes: list[str] = field(default_factory=list)  # Every key that has ever been swept.


def read_manifest(folder: Path) -> Manifest | None:
    """Read the manifest beside the job_idx_N folders. A new sweep has none."""
    try:
        content = files.read_json(folder / MANIFEST, MANIFEST_VERSION, StoredManifest)
        jobs = {int(number): content["shared"] | own for number, own in content["jobs"].items()}
        if not set(content["current"]) <= set(jobs):
            raise ValueError("it lists a job that has no settings")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        raise UserError(
            f"{folder / MANIFEST} is damaged ({error}). Once none of its jobs is queued, delete it: "
            "the next start makes it again from the runs."
        ) from None
    return Manifest(jobs, content["current"], content["axes"])


def known_jobs(folder: Path) -> Manifest:
    """The folder's manifest, completed with any run that it lacks. This writes nothing and imports no plugin."""
    stored = read_manifest(folder) or Manifest()
    jobs, axes = dict(stored.jobs), list(stored.axes)
    for number, path in job_folders(folder).items():
        if number not in jobs and (summary := read_summary(path)):
            jobs[number] = summary["swept"] | summary["given"]
            axes += summary["swept"]
    return Manifest(jobs, stored.current, list(dict.fromkeys(axes)))


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """The caller holds lock_manifest. What all jobs share is stored once, since every job reads this file."""
    first = next(iter(manifest.jobs.values()))
    shared = {
        name: value
        for name, value in first.items()
        if all(name in job and repr(job[name]) == repr(value) for job in manifest.jobs.values())
    }
    jobs = {
        str(number): {name: value for name, value in job.items() if name not in shared}
        for number, job in sorted(manifest.jobs.items())
    }
    content = {"axes": manifest.axes, "current": manifest.current, "shared": shared, "jobs": jobs}
    files.write_json(folder / MANIFEST, {"format_version": MANIFEST_VERSION} | content)


def lock_manifest(folder: Path) -> Lease:
    """Take the lease for writing. Readers need none, because the file is replaced in one step."""
    try:
        return Lease(folder / LOCKS, wait=True)
    except OSError as error:
        raise UserError(f"cannot write to {folder} ({error.strerror}): choose another out_dir or exp_name") from None

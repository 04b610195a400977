"""Choose the job that a command line names. Only a sweep's job or a branch needs the code in kilnlm/sweeps."""

from pathlib import Path

from kilnlm.experiment.record import Job
from kilnlm.experiment.run_files import read_summary
from kilnlm.settings.checks import note_unselected_plugins
from kilnlm.settings.config_file import Sweep, folder_of
from kilnlm.settings.keys import Settings

MANIFEST = "sweep.json"
JOB_PREFIX = "job_idx_"
LOCKS = ".locks"  # A lock on the sweep's folder itself would look like that of a single run in the same place.


def choose_job(
    sweep: Sweep, index: int | None, cluster: str | None = None, record: bool = True
) -> tuple[Settings, Job]:
    """Return one job's checked settings. With `record`, the sweep's manifest is brought up to date first."""
    if index is None and _is_plain_run(sweep):
        cfg, job = sweep.job(), Job(cluster)
    else:
        from kilnlm.sweeps.jobs import choose_in_sweep

        cfg, job = choose_in_sweep(sweep, index, cluster, record)
    if cfg.plugins and not sweep.numbers:  # With numbers, `sweep` or `compare` wrote it, and has printed this note.
        note_unselected_plugins(Settings.from_dict(sweep.chosen(number)) for number in sweep.indices)
    return cfg, job


def _is_plain_run(sweep: Sweep) -> bool:
    written = sweep.chosen(None)
    folder = folder_of(written)
    if folder is None or written.get("resume_exp_name"):
        return False  # A branch may have to find its parent among the jobs of a sweep.
    return bool(read_summary(folder)) or not ((folder / MANIFEST).exists() or job_folders(folder))


def job_folder(folder: Path, number: int) -> Path:
    return folder / f"{JOB_PREFIX}{number}"


def job_folders(folder: Path) -> dict[int, Path]:
    """Return the job folders that exist in a sweep's folder, by number."""
    numbered = ((job_number(path), path) for path in folder.glob(f"{JOB_PREFIX}*"))
    return dict(sorted((number, path) for number, path in numbered if number is not None))


def job_number(path: Path) -> int | None:
    """Return N for a folder named job_idx_N, and None for any other."""
    digits = path.name.removeprefix(JOB_PREFIX)
    return int(digits) if path.name.startswith(JOB_PREFIX) and digits.isdecimal() else None

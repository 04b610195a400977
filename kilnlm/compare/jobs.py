"""A study on disk. Each variant is an ordinary sweep, which grows by a job whenever the plan asks for another run."""

import math
from dataclasses import dataclass
from pathlib import Path

from typing_extensions import TypedDict

from kilnlm import files
from kilnlm.compare.plan import Losses, Plan, make_plan
from kilnlm.compare.study import Run, Study
from kilnlm.files import Lease
from kilnlm.identity import KILNLM, DataFacts, Record, difference
from kilnlm.messages import UserError, collect_notices
from kilnlm.report.study import STUDY_FILE
from kilnlm.run_folder import KILLED, LOCKS, read_summary, run_path
from kilnlm.source_code import kilnlm_checksum
from kilnlm.sweeps.launch import freeze
from kilnlm.sweeps.numbering import number_jobs
from kilnlm.sweeps.plan import JobState, job_state

MAX_STARTS = 3  # A run that is killed this often without getting further counts as failed.


@dataclass(frozen=True)
class Job:
    """A run that is ready to start."""

    run: Run
    number: int
    frozen: Path
    path: Path
    step: int


class Start(TypedDict):
    run: str
    step: int
    log: str


class StudyFolder:
    """Reads the runs of a study, and says which jobs to start.

    `starts` has only the starts that this command has made. A run that failed under an earlier command is thus tried
    once more, since its cause may have been fixed.
    """

    def __init__(self, study: Study) -> None:
        self.study = study
        self.starts: list[Start] = []
        self.losses: Losses = {}
        self.failures: dict[str, str] = {}  # The error of each variant that has failed.
        self.unfinished: dict[Run, JobState] = {}
        self.plan = Plan()
        self._paths: dict[Run, Path] = {}
        self._data_cache: dict[str, DataFacts] = {}

    def lock(self, wait: bool = False) -> Lease:
        folder = self.study.folder / LOCKS
        try:
            return Lease(folder, wait=wait)
        except OSError as error:
            raise UserError(f"cannot write to {self.study.folder} ({error.strerror}): choose another out_dir") from None
        except UserError:
            raise UserError(f"another `kilnlm compare` is working on {self.study.folder}: let it finish") from None

    def refresh(self) -> None:
        """Read what has ended since the last call, and bring the plan up to date. This writes nothing."""
        while True:
            self.plan = make_plan(self.study, self.losses, self.failures)
            known = len(self.losses), len(self.failures)
            self.unfinished = {}
            for runs in self._by_variant():
                if any(run not in self.losses for run in runs):
                    self._read(runs)
            if known == (len(self.losses), len(self.failures)):
                return

    def _by_variant(self) -> list[list[Run]]:
        groups = ([run for run in self.plan.runs if run.variant == name] for name in self.study.variants)
        return [group for group in groups if group]

    def _read(self, runs: list[Run]) -> None:
        sweep = number_jobs(self.study.sweep(runs)).sweep
        for run, number in zip(runs, sweep.numbers, strict=True):
            if run in self.losses:
                continue
            with collect_notices():  # The notes on these settings were printed when the study was read.
                state = job_state(sweep.job(number), self._data_cache)
            path = self._paths[run] = run_path(state.cfg)
            if state.status in ("diverged", "finished"):
                self._refuse_other_code(path, state)
            if state.status == "diverged":
                self.losses[run] = math.inf
            elif state.status == "finished":
                loss = (read_summary(path) or {}).get("valid/loss")
                self.losses[run] = math.inf if loss is None else loss
            elif error := self._final_error(path, state):
                self.failures.setdefault(run.variant, error)
            else:
                self.unfinished[run] = state

    def _refuse_other_code(self, path: Path, state: JobState) -> None:
        record = Record.from_json(read_summary(path) or {})
        is_mixed = record.earlier_code or difference({KILNLM: record.kilnlm}, {KILNLM: kilnlm_checksum()})
        if is_mixed and not state.cfg.allow_changed_plugins:
            raise UserError(
                f"kilnlm's own code has changed since {path} was trained, so a verdict might measure that change: "
                "undo it, choose another exp_name, or set allow_changed_plugins=true if it can't affect the losses"
            )

    def _final_error(self, path: Path, state: JobState) -> str | None:
        """Return the error of a run that is not worth starting again. A killed run is, up to MAX_STARTS times."""
        starts = [start for start in self.starts if start["run"] == str(path)]
        has_own_error = state.cause not in (None, KILLED)
        is_stuck = [start["step"] for start in starts].count(state.step) >= MAX_STARTS
        if state.status == "running" or not starts or not (has_own_error or is_stuck):
            return None
        cause = state.cause or f"it was started {MAX_STARTS} times and got no further"
        return f"{cause}\n  The run's log is {starts[-1]['log']}"

    def record(self) -> list[Job]:
        """Write each variant's manifest and the study's list of runs. Return the jobs that can start, in plan order."""
        jobs: dict[Run, Job] = {}
        for runs in self._by_variant():
            sweep = number_jobs(self.study.sweep(runs)).record()
            numbers = dict(zip(runs, sweep.numbers, strict=True))
            due = [run for run in runs if run in self.unfinished and self.unfinished[run].has_work_left]
            if due:
                frozen = freeze(sweep).resolve()
                jobs |= {
                    run: Job(run, numbers[run], frozen, self._paths[run], self.unfinished[run].step) for run in due
                }
        listed = {
            str(self._paths[run].relative_to(self.study.folder)): {"variant": run.variant, "size": run.size + 1}
            for run, counts in self.plan.runs.items()
            if counts
        }
        tuned = list(dict.fromkeys(name for variant in self.study.variants.values() for name in variant.grids))
        files.write_json(self.study.folder / STUDY_FILE, {"format_version": 1, "tune": tuned, "folders": listed})
        return [jobs[run] for run in self.plan.runs if run in jobs]

    def note_start(self, job: Job, log: Path) -> None:
        self.starts.append(Start(run=str(job.path), step=job.step, log=str(log)))

"""A study on disk. Each variant is an ordinary sweep, which grows by a job whenever the plan asks for another run."""

import dataclasses
import math
import shlex
from collections import Counter
from collections.abc import Container
from pathlib import Path

from typing_extensions import TypedDict

from kilnlm import files
from kilnlm.compare import Losses, Plan, make_plan
from kilnlm.files import Lease
from kilnlm.identity import KILNLM, DataFacts, Record, averaged, code_of, difference
from kilnlm.jobs.numbering import number_jobs
from kilnlm.jobs.states import JobState, job_state
from kilnlm.messages import RunError, UserError, collect_notices, notice
from kilnlm.report.listing import Listing, Place, read_listing
from kilnlm.report.statistics import FALSE_ALARMS, looks
from kilnlm.report.table import sign_of
from kilnlm.run_folder import (
    KILLED,
    LOCKS,
    Summary,
    checkpoint_path,
    checkpoint_steps,
    is_running,
    read_summary,
    recorded_cause,
    run_path,
    set_aside,
)
from kilnlm.settings import Settings
from kilnlm.source_code import kilnlm_checksum
from kilnlm.study.variants import Run, Study
from kilnlm.sweep import Launch, freeze

MAX_STARTS = 3  # A run that is killed this often without getting further counts as failed.
CURVE_EVERY = 0.125  # Unless the config says otherwise, a reported run is validated this often, for the figures.
BASELINE_FILE, COMMAND_FILE, PLUGINS = "baseline.yaml", "command.sh", "plugins"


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
        self.unfinished: dict[Run, JobState] = {}  # This includes finished runs that lack a score.
        self.plan = Plan()
        self._paths: dict[Run, Path] = {}
        self._done: set[Run] = set()
        self._outdated: set[Path] = set()  # Runs that `record` is to set aside, so that they start again.
        self._spare: list[Path] = []  # Checkpoints that it is to delete.
        self._data_cache: dict[str, DataFacts] = {}

    def lock(self, wait: bool = False) -> Lease:
        try:
            return Lease(self.study.folder / LOCKS, wait=wait)
        except OSError as error:
            raise UserError(f"cannot write to {self.study.folder} ({error.strerror}): choose another out_dir") from None
        except UserError:
            raise UserError(f"another `kilnlm compare` is working on {self.study.folder}: let it finish") from None

    def refresh(self, running: Container[Path] = ()) -> None:
        """Read what has ended since the last call, and bring the plan up to date. This writes nothing.

        `running` has the jobs that the caller has started and not yet waited for.
        """
        known = None
        while known != (len(self.losses), len(self.failures)):
            known = len(self.losses), len(self.failures)
            self.plan, self.unfinished = make_plan(self.study, self.losses, self.failures), {}
            for runs in (runs for runs in self._by_variant() if not self._done.issuperset(runs)):
                sweep = number_jobs(self.study.sweep(runs)).sweep
                for run, number in zip(runs, sweep.numbers, strict=True):
                    if run not in self._done:
                        with collect_notices():  # The notes on these settings were printed when the study was read.
                            self._read(run, sweep.job(number), running)

    def _by_variant(self) -> list[list[Run]]:
        groups = ([run for run in self.plan.runs if run.variant == name] for name in self.study.variants)
        return [group for group in groups if group]

    def _read(self, run: Run, cfg: Settings, running: Container[Path]) -> None:
        variant, path = self.study.variants[run.variant], run_path(cfg)
        self._paths[run], summary = path, read_summary(path)
        starts = [start for start in self.starts if start["run"] == str(path)]
        if path in running or is_running(path):
            self.unfinished[run] = JobState(cfg, "running", 0, None)
            return
        lacks_scores = False
        if summary:
            record = Record.from_json(summary)
            lacks_scores = summary["status"] == "finished" and variant.scores_more_than(record)
            if not variant.fits(record) or (lacks_scores and summary["step"] not in checkpoint_steps(path)):
                if len(starts) > 1:
                    raise RunError(f"the plugins or the data of {run.variant} have changed: give the command again")
                self._outdated.add(path)
                self.unfinished[run] = JobState(cfg, "pending", 0, None)
                return
            _refuse_other_code(path, record, cfg)

        state = job_state(cfg, self._data_cache)
        if summary and state.status in ("finished", "diverged"):
            if (loss := self._loss_of(summary, cfg)) is not None:
                self.losses[run] = loss
            if not lacks_scores:
                self.losses.setdefault(run, math.inf)  # A perplexity may overflow.
                self._done.add(run)
                self._spare += _spare_checkpoints(path, record) if state.status == "finished" else []
                return
            state = JobState(cfg, "stopped", state.step, recorded_cause(path))
        # A run that was killed is started again, and one that failed with an error of its own is not.
        is_stuck = [start["step"] for start in starts].count(state.step) >= MAX_STARTS
        if starts and (is_stuck or state.cause not in (None, KILLED)):
            cause = state.cause or f"it was started {MAX_STARTS} times and got no further"
            self.failures.setdefault(run.variant, f"{cause}\n  The run's log is {starts[-1]['log']}")
        else:
            self.unfinished[run] = state

    def _loss_of(self, summary: Summary, cfg: Settings) -> float | None:
        metric = self.study.metric
        value = summary.get("scores", {}).get(averaged(metric) if cfg.ema_decay else metric)
        return None if value is None or summary["status"] == "diverged" else sign_of(metric) * value

    def record(self) -> list[Launch]:
        """Write each variant's manifest and the study's list of runs. Return the jobs that can start."""
        while self._outdated:
            place = set_aside(self._outdated.pop())
            notice(f"{place} had other code or data than the study, or no weights to score, so that run is repeated")
        while self._spare:
            files.remove(self._spare.pop())
        jobs: dict[Run, Launch] = {}
        for runs in self._by_variant():
            sweep = number_jobs(self.study.sweep(runs)).record()
            numbers = dict(zip(runs, sweep.numbers, strict=True))
            due = [run for run in runs if run in self.unfinished and self.unfinished[run].has_work_left]
            for is_reported in {self._is_reported(run) for run in due}:
                curve = {"eval_every_steps": CURVE_EVERY} if is_reported else {}
                frozen = freeze(dataclasses.replace(sweep, config=curve | sweep.config, _converted={}))
                for run in (run for run in due if self._is_reported(run) == is_reported):
                    jobs[run] = Launch(self.unfinished[run].cfg, numbers[run], frozen)
        self._listing().write(self.study.folder)

        # The variants take turns, so that none of them has the machine while it is quiet.
        turns, order = Counter[object](), {}
        for run in self.plan.runs:
            stage = run.size, run.budget != 1, run.seed in self.study.confirmation_seeds, run.seed
            order[run] = *stage, turns[stage, run.variant]
            turns[stage, run.variant] += 1
        return [jobs[run] for run in sorted(jobs, key=order.__getitem__)]

    def _is_reported(self, run: Run) -> bool:
        return run.budget == 1 and run.seed in self.study.confirmation_seeds

    def _listing(self) -> Listing:
        study, plan = self.study, self.plan
        folders = {
            self._paths[run].relative_to(study.folder).as_posix(): Place(
                variant=run.variant,
                size=run.size + 1,
                held_out=run.seed in study.confirmation_seeds,
                false_alarms=plan.false_alarms.get((run.variant, run.size), FALSE_ALARMS),
            )
            for run, counts in plan.runs.items()
            if counts
        }
        first_looks = {
            study.key_of_looks(*at): list(looks(study.n_seeds, study.max_seeds)) for at in sorted(plan.judged)
        }
        return Listing(
            tune=list(dict.fromkeys(name for variant in study.variants.values() for name in variant.grids)),
            folders=folders,
            metric=study.metric,
            command=shlex.join(["kilnlm", "compare", f"--config={BASELINE_FILE}", *study.flags]),
            stopped=plan.stopped | dict.fromkeys(study.unchanged, "it is identical to the baseline in every setting"),
            failures=self.failures,
            first_looks=first_looks | (read_listing(study.folder) or Listing()).first_looks,
        )

    def write_command(self) -> None:
        """Keep what someone else needs to run the study again, besides the data."""
        folder = self.study.folder
        files.write_text(folder / BASELINE_FILE, self.study.baseline.written.to_yaml())
        for variant in self.study.variants.values():
            for name, source in variant.call(_plugin_files, variant.cfg).items():
                (folder / PLUGINS / variant.folder_name).mkdir(parents=True, exist_ok=True)
                files.write_bytes(folder / PLUGINS / variant.folder_name / name, source)
        lines = [
            "#!/bin/sh",
            f"# Run this where the paths in {BASELINE_FILE} and in the ideas lead to the data and the plugins.",
            f"# {PLUGINS}/ has a copy of each variant's plugins, and report.html has the versions.",
            f'exec kilnlm compare --config "$(dirname "$0")/{BASELINE_FILE}" {shlex.join(self.study.flags)} "$@"',
        ]
        files.write_text(folder / COMMAND_FILE, "\n".join(lines) + "\n")

    def note_start(self, job: Launch, step: int, log: Path) -> None:
        self.starts.append(Start(run=str(job.path), step=step, log=str(log)))

    def step_of(self, job: Launch) -> int:
        return next(state.step for state in self.unfinished.values() if run_path(state.cfg) == job.path)


def _plugin_files(cfg: Settings) -> dict[str, bytes]:
    return {file.path.name: file.source for plugin in code_of(cfg).values() for file in plugin.files.values()}


def _refuse_other_code(path: Path, record: Record, cfg: Settings) -> None:
    is_mixed = record.earlier_code or difference({KILNLM: record.kilnlm}, {KILNLM: kilnlm_checksum()})
    if is_mixed and not cfg.allow_changed_plugins:
        raise UserError(
            f"kilnlm's own code has changed since {path} was trained, so a verdict might measure that change: "
            "undo it, choose another exp_name, or set allow_changed_plugins=true if it can't affect the losses"
        )


def _spare_checkpoints(run: Path, record: Record) -> list[Path]:
    """Those that a finished run saved only in order to resume. It keeps them if the user asked for save_optim."""
    cfg = record.settings
    if cfg.save_optim or record.kilnlm != kilnlm_checksum() or cfg.steps_budget not in checkpoint_steps(run):
        return []
    return [checkpoint_path(run, step) for step in checkpoint_steps(run) if not cfg.is_due(step, cfg.save_every_steps)]

"""Run a study on this machine. Whenever a job ends, the plan is updated and its device gets the next job."""

import sys
import time

from tqdm import tqdm

from kilnlm.compare.jobs import Job, StudyFolder
from kilnlm.compare.printing import best_so_far, describe_run, introduction, share_done
from kilnlm.compare.study import Run
from kilnlm.messages import notice
from kilnlm.sweeps.local import JobPool, log_path

POLL_SECONDS = 1.0  # For jobs that another process runs, such as those that a killed study left behind.


def run_study(folder: StudyFolder) -> None:
    study = folder.study
    most_at_once = [variant.cfg for variant in study.variants.values()] * max(study.n_seeds, 3)
    started: dict[Run, Job] = {}
    with folder.lock(), JobPool[Run](most_at_once) as pool, Progress(folder) as progress:
        while True:
            folder.refresh()
            for job in folder.record():
                if pool.has_room and job.run not in pool.running:
                    started[job.run] = job
                    pool.start(job.run, job.number, job.frozen)
            progress.show()
            if pool.running:
                job = started[pool.wait()[0]]
                folder.note_start(job, log_path(job.number, job.frozen))  # Until now, an error was an older start's.
            elif folder.unfinished:
                time.sleep(POLL_SECONDS)
            else:
                return


class Progress:
    """A bar with the best losses so far, or one line for each run where stderr is no terminal."""

    def __init__(self, folder: StudyFolder) -> None:
        self.folder = folder
        self.bar = tqdm(
            bar_format="{percentage:3.0f}%|{bar:16}| {elapsed} {desc}",
            total=1,
            leave=False,
            disable=None,
            dynamic_ncols=True,
        )
        self.seen: set[Run] | None = None
        self.told: set[str] = set()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()

    def show(self) -> None:
        folder, study = self.folder, self.folder.study
        if self.seen is None:
            self.seen = set(folder.losses)
            if folder.unfinished:
                notice(introduction(study, folder.losses))
        for run, loss in folder.losses.items():
            if run not in self.seen and not sys.stderr.isatty():
                notice(describe_run(study, run, loss))
            self.seen.add(run)
        for name, error in folder.failures.items():
            if name not in self.told:
                notice(f"{name} failed, so it gets no more runs: {error}")
            self.told.add(name)

        self.bar.n = share_done(study, folder.plan, folder.losses)
        self.bar.set_description_str(best_so_far(study, folder.losses))

from experiment.numbering import number_jobs
from settings.config_file import Sweep


def numbered(sweep: Sweep) -> Sweep:
    return number_jobs(sweep).record() if sweep.n_jobs > 1 else sweep

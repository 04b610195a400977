"""The result of a study that has ended. Its numbers and sentences are those of `kilnlm report` on the same folder."""

import json
from dataclasses import dataclass
from typing import Any

from kilnlm.compare.jobs import StudyFolder
from kilnlm.compare.printing import describe_results
from kilnlm.compare.study import BASELINE
from kilnlm.messages import RunError, collect_notices
from kilnlm.report.findings import Question, report_on_runs
from kilnlm.report.page import write_report


@dataclass(frozen=True)
class Result:
    text: str
    content: dict[str, Any]  # For --json.
    warnings: list[str]


def conclude(folder: StudyFolder) -> Result:
    """Write the study's report, and return what to print."""
    study, plan = folder.study, folder.plan
    if BASELINE in plan.stopped and not folder.failures and not plan.size:
        raise RunError(f"the baseline diverged at every setting that was tried: its runs are in {study.folder}")
    endings = [f"{name}: identical to the baseline, since it changes no setting." for name in study.unchanged]
    endings += [f"{name} was stopped, because {reason}." for name, reason in plan.stopped.items()]
    extra = {"stopped": plan.stopped | dict.fromkeys(study.unchanged, "it is identical to the baseline")}
    extra["failures"] = folder.failures
    if (BASELINE, 0) not in plan.winners:
        return Result("\n".join(endings), {"comparisons": [], "trends": {}} | extra, [])

    found = report_on_runs(study.folder, Question())
    with collect_notices():  # The last line below says where the files are.
        write_report(found, study.folder)
    content = json.loads(found.to_json()) | extra
    if any(comparison["seeds_needed"] for comparison in content["comparisons"]):
        endings.append("The same command with a higher --seeds adds only the missing runs.")
    paragraphs = [
        describe_results(study, plan, content["comparisons"]),
        "\n".join([*found.sentences, *endings]),
        f"The figures, the method and a LaTeX table are in {study.folder / 'report.html'} and beside it.",
    ]
    return Result("\n\n".join(filter(None, paragraphs)), content, found.warnings)

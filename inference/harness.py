"""lm-eval's tasks. It builds the prompts and computes the metrics, and inference/likelihood.py answers its requests."""

import functools
import math
from dataclasses import dataclass
from typing import Any

from support import files
from support.messages import UserError, did_you_mean, first_line, import_extra


@dataclass(frozen=True)
class HarnessTask:
    name: str
    task: Any  # or a group of them
    manager: Any
    digest: str = "lm-eval"

    def score(self, likelihoods: Any) -> dict[str, float]:
        options = {"task_manager": self.manager, "bootstrap_iters": 0, "log_samples": False}
        found = _lm_eval().simple_evaluate(model=as_lm(likelihoods), tasks=[self.task], **options)["results"]
        return {
            f"task/{name}/{key.removesuffix(',none')}": float(value)
            for name, metrics in found.items()
            for key, value in metrics.items()
            if "," in key and "_stderr" not in key and isinstance(value, int | float) and math.isfinite(value)
        }


def open_harness_tasks(names: list[str]) -> list[HarnessTask]:
    """Each is the name of a task, a group or a tag, or a YAML file in lm-eval's format."""
    _lm_eval()
    from lm_eval.tasks import TaskManager

    paths = {name: str(files.user_path(name)) for name in names if name.lower().endswith(".yaml")}
    manager, tasks = TaskManager(include_defaults=len(paths) < len(names)), []
    for name in names:
        if name not in paths and name not in manager.all_tasks:
            raise UserError(
                f"eval_tasks: {name} is neither a .jsonl file nor a task of lm-eval; "
                + did_you_mean(name, manager.all_tasks)
            )
        try:
            loaded = manager.load(paths.get(name, name))
        except Exception as error:
            raise UserError(f"eval_tasks: lm-eval cannot load {name}: {first_line(error)}") from None
        for own, task in loaded["tasks"].items():
            if task.OUTPUT_TYPE == "generate_until":
                raise UserError(f"eval_tasks: {own} generates text, which kilnlm doesn't score: run it on an export")
        members = {member for group in loaded["group_map"].values() for member in group}
        tops = {own: task for own, task in (loaded["tasks"] | loaded["groups"]).items() if own not in members}
        tasks += [HarnessTask(own, task, manager) for own, task in tops.items()]
    return tasks


def as_lm(scorer: Any) -> Any:
    from lm_eval.api.model import LM
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

    class Model(LM):
        def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
            return scorer([request.args for request in requests])

        def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
            vocabulary = scorer.tokenizer.vocabulary
            first = (vocabulary.start_ids or [vocabulary.eot_id])[0]
            cut = functools.partial(
                get_rolling_token_windows, prefix_token=first, max_seq_len=scorer.seq_len, context_len=1
            )
            texts = [list(map(make_disjoint_window, cut(scorer.encode(request.args[0])))) for request in requests]
            answers = iter(scorer.of_ids([pair for pairs in texts for pair in pairs]))
            return [sum(next(answers)[0] for _ in pairs) for pairs in texts]

        def generate_until(self, requests: list[Any]) -> list[str]:
            raise UserError("kilnlm doesn't score tasks that generate text")

    return Model()


def _lm_eval() -> Any:
    return import_extra("lm_eval", "an entry of eval_tasks that is not a .jsonl file", extra="tasks")

"""lm-eval's tasks. It builds the prompts and computes the metrics, and likelihood.py answers its requests."""

import contextlib
import functools
import math
import numbers
import random
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from kilnlm import files
from kilnlm.inference.scoring import Answer, Request, Scores, checksum
from kilnlm.messages import UserError, did_you_mean, first_line, import_extra
from torch_utils import seeded

PYTHON_SEED, OTHER_SEEDS = 0, 1234  # lm-eval's defaults, so that the shots are those of its own command


@dataclass(frozen=True)
class HarnessTask:
    """A task, or a group of them."""

    name: str
    loaded: dict[str, Any]  # as lm-eval's TaskManager gives it
    requests: list[Request]
    checksums: dict[str, str]
    score_names: list[str]

    def score(self, scorer: Any) -> Scores:
        results = _evaluate(self.loaded, scorer, scorer.whole_texts)["results"]
        return {f"task/{name}/{key}": value for name in results for key, value in _metrics(results[name]).items()}


def open_harness_tasks(names: list[str]) -> list[HarnessTask]:
    """Each is the name of a task, a group or a tag, or a YAML file in lm-eval's format."""
    import_extra("lm_eval", "an entry of eval_tasks that is not a .jsonl file", extra="tasks")
    from lm_eval.tasks import TaskManager

    paths = {name: str(files.user_path(name)) for name in names if name.lower().endswith((".yaml", ".yml"))}
    manager, tasks = TaskManager(include_defaults=len(paths) < len(names)), []
    for name in names:
        if name not in paths and name not in manager.all_tasks:
            raise UserError(
                f"eval_tasks: {name} is neither a .jsonl file nor a task of lm-eval; "
                + did_you_mean(name, manager.all_tasks)
            )
        try:
            with _fixed_seeds():  # A task may shuffle its items or their choices as it loads.
                loaded = manager.load(paths.get(name, name))
        except Exception as error:
            raise UserError(f"eval_tasks: lm-eval cannot load {name}: {first_line(error)}") from None
        for own, task in loaded["tasks"].items():
            _prepare(own, task)
        members = {member for group in loaded["group_map"].values() for member in group}
        for own, task in (loaded["tasks"] | loaded["groups"]).items():
            if own not in members:
                tasks.append(_try_out(own, manager.load([task])))
    return tasks


def _prepare(name: str, task: Any) -> None:
    if task.OUTPUT_TYPE == "generate_until":
        raise UserError(f"eval_tasks: {name} generates text, which kilnlm doesn't score: run it on an export")
    if getattr(task, "UNSAFE_CODE", False):
        raise UserError(f"eval_tasks: {name} is marked unsafe_code, which kilnlm doesn't run: run it on an export")
    aggregations = {metric: functools.partial(_or_nan, function) for metric, function in task.aggregation().items()}
    task.aggregation = lambda: aggregations


def _or_nan(aggregate: Callable[[list[Any]], Any], items: list[Any]) -> Any:
    """A perplexity by words overflows on a text without spaces, and that must not cost the other metrics."""
    try:
        return aggregate(items)
    except ArithmeticError:
        return math.nan


def _try_out(name: str, loaded: dict[str, Any]) -> HarnessTask:
    """Score it once with made-up answers. That finds what would fail, and shows all that its scores depend on."""
    requests: list[Request] = []

    def continuations(pairs: list[Request]) -> list[Answer]:
        requests.extend(pairs)
        draws = [zlib.crc32(repr(pair).encode()) for pair in pairs]
        return [(-1 - draw / 2**30, draw % 2 == 0) for draw in draws]

    def whole_texts(texts: list[str]) -> list[float]:
        return [total for total, _ in continuations([("", text) for text in texts])]

    try:
        found = _evaluate(loaded, continuations, whole_texts, log_samples=True)
    except Exception as error:
        raise UserError(f"eval_tasks: lm-eval cannot score {name}: {first_line(error)}") from None

    def rounded_metrics(own: str) -> dict[str, str]:
        """Their last digits depend on the CPU."""
        return {key: f"{value or 0:.6g}" for key, value in sorted(_metrics(found["results"].get(own, {})).items())}

    checksums = {}
    for own in loaded["tasks"]:
        items = [(item["arguments"], item["target_hash"], item["doc_hash"]) for item in found["samples"][own]]
        checksums[own] = checksum([items, rounded_metrics(own)])
    for own, group in loaded["groups"].items():
        checksums[own] = checksum(
            [sorted(checksums[task.task_name] for task in group.get_all_tasks()), rounded_metrics(own)]
        )
    score_names = [f"task/{own}/{key}" for own in checksums for key in rounded_metrics(own)]
    return HarnessTask(name, loaded, requests, checksums, score_names)


def _evaluate(
    loaded: dict[str, Any],
    continuations: Callable[[list[Request]], list[Answer]],
    whole_texts: Callable[[list[str]], list[float]],
    log_samples: bool = False,
) -> dict[str, Any]:
    """lm-eval takes every rank for the only one, so each gets all the metrics. The scorer shares out the work."""
    from lm_eval.api.model import LM
    from lm_eval.evaluator import evaluate

    class Model(LM):
        def loglikelihood(self, requests: list[Any]) -> list[Answer]:
            return continuations([request.args for request in requests])

        def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
            return whole_texts([request.args[0] for request in requests])

        def generate_until(self, requests: list[Any]) -> list[str]:
            raise UserError("kilnlm doesn't score tasks that generate text")

    for task in loaded["tasks"].values():
        task.set_fewshot_seed(OTHER_SEEDS)
    with _fixed_seeds():
        return evaluate(lm=Model(), task_dict=loaded, bootstrap_iters=0, log_samples=log_samples)


def _metrics(results: dict[str, Any]) -> Scores:
    """lm-eval's key for a metric is its name, a comma and its filter's name."""
    return {
        key.removesuffix(",none"): float(value) if math.isfinite(value) else None
        for key, value in results.items()
        if "," in key and "_stderr" not in key and isinstance(value, numbers.Real)
    }


@contextlib.contextmanager
def _fixed_seeds() -> Iterator[None]:
    with seeded(OTHER_SEEDS):
        random.seed(PYTHON_SEED)
        yield

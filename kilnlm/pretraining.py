"""The data of next-token prediction, and how a model is scored on it."""

import dataclasses
import sys
from collections.abc import Iterable
from typing import Any

import torch

from data import TrainLoader
from engine import TorchEngine
from kilnlm import migrate
from kilnlm.corpus.datasets import open_datasets
from kilnlm.identity import DataFacts, Record, averaged
from kilnlm.inference.validation import validation_metrics
from kilnlm.layers.language_model import LanguageModel
from kilnlm.layers.roles import idle_params
from kilnlm.messages import UserError, notice, say
from kilnlm.resolve import resolve_model, with_budget_for
from kilnlm.run_folder import TOKENIZER, Progress, earlier_runs, read_summary
from kilnlm.settings import Settings, is_whole_model
from kilnlm.settings_checks import refuse_layers_for_hugging_face
from kilnlm.tokenization import load_tokenizer, located
from models import construct_model
from torch_utils import StopFlag, World


def with_tokens_budget(given: Settings, data: DataFacts) -> Settings:
    """Count the model's parameters, if the budget is given as tokens_per_param."""
    return with_budget_for(given, active_params(model_for_counting(given, data))) if given.tokens_per_param else given


def model_for_counting(given: Settings, data: DataFacts) -> LanguageModel:
    return construct_model(resolve_model(given, data.vocab_size, data.n_rows), meta=True, hf_config=data.hf_config)


def active_params(model: LanguageModel) -> int | None:
    idle = idle_params(model)
    return None if idle is None else sum(param.numel() for param in model.parameters()) - idle


class TextData:
    """The training and validation tokens, the tasks, and the model of `init_from`, whose tokenizer they need."""

    def __init__(self, given: Settings) -> None:
        self.given, self.starting_point = given, None
        self._tokenizer_copies = [run / TOKENIZER for run in earlier_runs(given)]
        if given.init_from or (given.model != "transformer" and not is_whole_model(given)):
            from kilnlm.transfer.init_from import StartingPoint

            self.starting_point = StartingPoint(given)
        self.datasets = open_datasets(given, self._tokenizer_for_raw_text)
        for run in earlier_runs(given)[:1]:
            migrate.refuse_changed_tokens(read_summary(run), self.datasets.train)
        self.tasks: list[Any] = []
        if given.eval_tasks:
            from kilnlm.inference.tasks import open_tasks

            self.tasks = open_tasks(given.eval_tasks)
            if not self.datasets.vocabulary:
                raise UserError("eval_tasks needs to tokenize, and the data doesn't name its tokenizer: set tokenizer")
            self.tokenizer = load_tokenizer(located(self.datasets.vocabulary, *self._tokenizer_copies).name)
        facts = self.starting_point.data_facts(self.datasets) if self.starting_point else self.datasets.facts
        scored = {f"task/{name}": checksum for task in self.tasks for name, checksum in task.checksums.items()}
        self.facts = self.datasets.with_checksums(dataclasses.replace(facts, scored=scored))

    def _tokenizer_for_raw_text(self) -> str | None:
        """That of the run which this one continues or branches from, or else that of the model which it starts from."""
        for copy in self._tokenizer_copies:
            summary = read_summary(copy.parent)
            if summary and summary["step"] and (recorded := Record.from_json(summary).data.tokenizer):
                return located(recorded, copy).name
        return self.starting_point.tokenizer_name() if self.starting_point else None

    def train_loader(self, record: Record, world: World) -> TrainLoader:
        """It also refuses what doesn't suit the run's final settings."""
        if record.data.hf_config:
            refuse_layers_for_hugging_face(record.settings)
        if self.tasks:
            from kilnlm.inference.tasks import check_scorable

            check_scorable(self.tasks, self.tokenizer, record.settings)
        return TrainLoader(self.datasets, record, world)

    def describe(self, record: Record, progress: Progress) -> list[tuple[str, str]]:
        return self.datasets.describe(record, progress)

    def validate(self, engine: TorchEngine, stop: StopFlag | None = None) -> dict[str, float | None]:
        def watching(items: Iterable[Any]) -> Iterable[Any]:
            return stop.watching(items, engine.world) if stop else items

        def scores() -> dict[str, float | None]:
            found = validation_metrics(engine.model, self.datasets, engine.cfg, engine.world, watching)
            for task in self.tasks:
                from kilnlm.inference.likelihood import Scorer

                found |= task.score(Scorer(engine.model, self.tokenizer, engine.cfg.seq_len, engine.world, watching))
            return found

        if not self.datasets.valid and not self.tasks:
            return {}
        with engine.evaluating():
            metrics = scores()
        if engine.callbacks and engine.callbacks.ema:
            with engine.evaluating(engine.callbacks.ema.in_place()):
                metrics |= {averaged(key): value for key, value in scores().items()}
        return metrics

    def show_sample(self, engine: TorchEngine) -> None:
        """Print a sample from the finished model."""
        vocabulary, cfg = self.datasets.vocabulary, engine.cfg
        if not cfg.sample_tokens or not vocabulary or engine.sharded or not engine.model.causal:
            return
        try:
            tokenizer = load_tokenizer(located(vocabulary, *self._tokenizer_copies).name)
        except UserError as error:
            notice(f"warning: no sample: {error}")
            return
        from kilnlm.inference.decoding import Sampling, generate

        prompt = self.datasets.train[0].read(0, 1).tolist()
        how = Sampling(cfg.sample_tokens, vocabulary.size, temperature=0.7, seed=cfg.seed)
        with engine.evaluating(), torch.compiler.set_stance("force_eager"):  # Each length would be compiled anew.
            ids = [id for _, id in generate(engine.model, {0: prompt}, how)]
        say(f"\nA sample from the model:\n\n{tokenizer.to_text(prompt + ids)}\n", sys.stdout)

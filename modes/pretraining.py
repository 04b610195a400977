"""Next-token prediction."""

import dataclasses
import functools
import sys
from collections.abc import Iterable

import torch

from corpus.datasets import open_datasets
from corpus.tokenizers import load_tokenizer
from data import Batch, TrainLoader, get_dataloaders
from engine import TorchEngine
from experiment.record import DataFacts, Progress, Record
from inference.decoding import Sampling, generate
from layers.labelled import LabelledHead
from models import Transformer, construct_model
from probes.leaks import refuse_leaks
from probes.shards import refuse_wrong_on_shards
from settings.keys import Settings
from settings.registry import listed
from support.messages import UserError, notice, say
from torch_utils import StopFlag, World
from transfer.init_from import load_initial_weights, tokenizer_of_start, with_architecture


class Pretraining:
    def __init__(self, given: Settings) -> None:
        self.given, self.datasets = given, open_datasets(given, functools.partial(tokenizer_of_start, given))
        self.token_dtypes = {
            shard.dtype.name for stream in self.datasets.streams for shard in stream.shards if shard.raw
        }

    def facts(self) -> DataFacts:
        return self.datasets.with_digests(with_architecture(self.given, self.datasets))

    def build(self, record: Record, world: World, fresh: bool) -> TorchEngine:
        self.record, cfg = record, record.settings
        self.train_data, self.valid_data = get_dataloaders(record, self.datasets, world)
        sharded = cfg.parallel == "fsdp" and world.size > 1
        model = construct_model(cfg, meta=sharded, hf_config=record.data.hf_config)
        if isinstance(model, Transformer):
            # What is to be sharded may not fit whole, so its first blocks stand in for it.
            few = min(cfg.n_layers, 2 * len(listed(cfg.mixers)))
            model.elementwise = refuse_leaks(Transformer(cfg.replace(n_layers=few)) if sharded else model, world)
        elif model.has_unbalanced_experts:
            notice("warning: nothing balances this model's experts: it has no balance loss, and no bias is moved")
        if not record.roles_by_use:
            model.elementwise = set()
        model.labelled = LabelledHead() if any(source.is_labelled for source in self.datasets.train) else None
        engine = TorchEngine(model, cfg, world)
        if sharded:
            refuse_wrong_on_shards(model, cfg)
        if fresh:
            self.record = dataclasses.replace(record, init_digest=load_initial_weights(engine))
        return engine

    def describe(self, progress: Progress) -> list[tuple[str, str]]:
        return self.datasets.describe(self.record, progress)

    def micro_batches(self, rows_seen: int, rows: int | None = None) -> list[Batch]:
        if rows not in (None, self.train_data.cfg.batch_size):  # The batch is growing.
            record = dataclasses.replace(self.record, settings=self.record.settings.replace(batch_size=rows))
            self.train_data = TrainLoader(self.datasets, record, self.train_data.world)
        return self.train_data.micro_batches(rows_seen)

    def validate(self, engine: TorchEngine, stop: StopFlag | None = None) -> dict[str, float]:
        if not self.valid_data:
            return {}

        def loss(data: Iterable[Batch], averaged: bool = False) -> float:
            batches = stop.watching(data, engine.world) if stop else data
            return engine.evaluate(batches, engine.ema) if averaged else engine.evaluate(batches)

        labelled = LabelledHead() if self.datasets.valid and self.datasets.valid.is_labelled else None
        # What is validated on must not change a bit of training, so each has its own head.
        of_training, engine.model.labelled = engine.model.labelled, labelled
        try:
            metrics = self.datasets.valid_metrics(loss(self.valid_data))
        finally:
            engine.model.labelled = of_training
        if labelled:
            metrics["valid/accuracy"] = labelled.accuracy(engine.world)
        return metrics | ({"valid/ema_loss": loss(self.valid_data, averaged=True)} if engine.ema else {})

    def show(self, engine: TorchEngine) -> None:
        vocabulary, cfg = self.datasets.vocabulary, engine.cfg
        if not cfg.sample_tokens or not vocabulary or engine.sharded:
            return
        try:
            tokenizer = load_tokenizer(vocabulary.name)
        except UserError as error:
            notice(f"warning: no sample: {error}")
            return
        prompt = self.datasets.train[0].read(0, 1).tolist()
        how = Sampling(cfg.sample_tokens, vocabulary.size, temperature=0.7, seed=cfg.seed)
        with engine.evaluating(), torch.compiler.set_stance("force_eager"):  # Each length would be compiled anew.
            ids = [id for _, id in generate(engine.model, {0: prompt}, how)]
        say(f"\nA sample from the model:\n\n{tokenizer.to_text(prompt + ids)}\n", sys.stdout)

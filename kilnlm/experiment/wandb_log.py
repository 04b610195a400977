"""A copy of the metrics in Weights & Biases. Nothing that goes wrong there ends training."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kilnlm import files
from kilnlm.experiment.record import Record
from kilnlm.messages import UserError, notice
from kilnlm.settings.fields import MODEL, TRAINING
from kilnlm.settings.keys import KEYS, keys_of_kind

# wandb has the hashes of earlier releases, so these lists and their order never change. Newer settings count if set.
ALWAYS_HASHED = """seq_len vocab_size sampler sampler_seed intra_doc_masking separator_id model init_from reinit d_model
    n_layers n_heads n_kv_heads expand mlp_class rms_norm qk_norm rope_theta tie_embeddings mup_base_width
    mup_input_mult mup_output_mult dropout mode encoder memory_slots prefix_length document_tokens bank_size
    backprop_dropout steps_budget tokens_budget epochs grad_accumulation_steps batch_size optim lr embedding_lr head_lr
    vector_lr weight_decay beta1 beta2 eps dampening muon_momentum grad_clip scheduler warmup_steps cooldown_steps
    cooldown_ratio cooldown_shape lr_start lr_end lr_end_pct seed""".split()  # noqa: SIM905
HASHED_IF_SET = """mixers optim_args rest_optim batch_size_start batch_ramp_steps ema_decay addons bigram_rows table_lr
    attention_window n_memories memories_per_token n_experts experts_per_token expert_width
    balance_weight""".split()  # noqa: SIM905


def settings_hash(record: Record) -> str:
    """Equal for two runs that would train the same model."""
    cfg = record.settings
    values: list[Any] = [getattr(cfg, name) for name in ALWAYS_HASHED]
    later = dict.fromkeys([*HASHED_IF_SET, *sorted(set(keys_of_kind(MODEL, TRAINING)) - set(ALWAYS_HASHED))])
    values += [(name, getattr(cfg, name)) for name in later if getattr(cfg, name) != KEYS[name].default]
    values += [*sorted(cfg.own.items()), *sorted((record.code or record.plugins).values()), *record.earlier_code]
    return hashlib.sha256(repr((values, record.data.mixture_checksum, record.parent)).encode()).hexdigest()[:16]


def refuse_existing_run(record: Record) -> None:
    try:
        import wandb

        filters = {"config.settings_hash": settings_hash(record), "summary_metrics.status": "finished"}
        twin = next(iter(wandb.Api().runs(record.settings.wandb_project, filters=filters)), None)
    except Exception as error:
        notice(f"warning: could not ask wandb for an existing run ({error})")
        return
    if twin is not None:
        raise UserError(f"wandb has these settings as the finished run {twin.name}: set check_existing_wandb_run=false")


class WandbLog:
    def __init__(self, record: Record, run_id: str, folder: Path, job_cluster: str | None) -> None:
        cfg = record.settings
        self._run: Any = None
        with self._survive():
            # By default finish() waits for uploads for ever, and SLURM's requeue waits for that.
            os.environ.setdefault("WANDB_FINISH_TIMEOUT", "60")
            import wandb

            self._run = wandb.init(
                project=cfg.wandb_project,
                name=cfg.wandb_run_name or cfg.exp_name,
                group=cfg.exp_name.partition("/job_idx_")[0] if "/job_idx_" in cfg.exp_name else None,
                notes=f"from {record.parent.exp_name} at step {record.parent.step}" if record.parent else None,
                dir=files.user_path(cfg.wandb_dir or folder),
                id=run_id,
                resume="allow",
                config=cfg.to_dict() | {"settings_hash": settings_hash(record), "job_cluster": job_cluster},
                allow_val_change=True,
                settings=wandb.Settings(console="off"),
            )
            # wandb drops a `step=` below its last one, and with it the steps that a resume repeats.
            self._run.define_metric("*", step_metric="step")

    def log(self, row: dict[str, Any]) -> None:
        if self._run:
            with self._survive():
                self._run.log(row)

    def finish(self, status: str) -> None:
        if self._run:
            with self._survive():
                self._run.summary["status"] = status
                self._run.finish(exit_code=0 if status in ("finished", "stopped") else 1)

    @contextlib.contextmanager
    def _survive(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            notice(f"warning: wandb failed, so metrics go on in metrics.jsonl alone ({type(error).__name__}: {error})")

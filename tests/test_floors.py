"""A short use of every dependency and extra. `.ci/floors` runs it on the oldest versions that pyproject.toml allows."""

import json
import re
import tomllib

import pytest
import torch
from helpers import ROOT, random_ids
from rounding import assert_close

from kilnlm.corpus.shards import open_shards
from kilnlm.transfer.load import open_with_values

DEMO = {"trainset_path": "demo:train", "validset_path": "demo:valid", "valid_tokens": 256}


def test_every_requirement_has_a_floor():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for requirements in [project["dependencies"], *project["optional-dependencies"].values()]:
        for requirement in requirements:
            assert re.fullmatch(r"[\w-]+>=[\d.]+", requirement)


@pytest.mark.slow
@pytest.mark.plots
@pytest.mark.parametrize("optim", ["muon", "sfo_adamw"])
def test_a_run_resumes_exactly(lab, optim):
    settings = {"optim": optim, "dropout": 0.1, "steps_budget": 6}
    lab.run("straight", **settings)
    lab.run(stop_at_step=3, **settings)
    lab.run(**settings)
    lab.assert_identical("a", "straight")
    assert (lab.out / "a" / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_wandb_logs_and_knows_the_limit_on_its_last_uploads(lab):
    import wandb

    lab.run(use_wandb=True, wandb_dir=lab.root, steps_budget=2)
    wandb.teardown()
    assert list(lab.root.glob(f"wandb/offline-run-*/run-{lab.summary()['wandb_id']}.wandb"))
    assert wandb.Settings(finish_timeout=60).finish_timeout == 60


@pytest.mark.slow
@pytest.mark.plots
def test_a_report_draws_a_sweep_and_fits_a_law(lab, kilnlm):
    lab.write_config(lr=[0.003, 0.01], steps_budget=4)
    for index in range(2):
        lab.run("s", f"--job_idx={index}")
    kilnlm("report", lab.out)
    assert "<img" in (lab.out / "report.html").read_text() and list(lab.out.rglob("*.pdf"))
    rows = [f"{size},{400 * size**-0.3 + 2}" for size in (1e6 * 2**doublings for doublings in range(7))]
    (lab.root / "sizes.csv").write_text("\n".join(["n_params,loss", *rows]))
    assert "b = -0.300, c = 2.000" in kilnlm("report", lab.root / "sizes.csv")


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{}, {"mixers": "deltanet,attention", "qk_norm": True, "mlp_class": "moe"}], ids=["dense", "hybrid"]
)
def test_an_export_gives_our_logits_and_trains_on(lab, kilnlm, changes):
    import transformers

    lab.run(n_layers=2, steps_budget=4, **DEMO, **changes)
    kilnlm("export", lab.out / "a", "--out", lab.root / "hf")
    stock, ids = transformers.AutoModelForCausalLM.from_pretrained(lab.root / "hf"), torch.tensor(random_ids(16))[None]
    assert_close(stock(ids).logits, open_with_values(str(lab.out / "a"), {}).load().logits(ids))
    lab.run("on", init_from=lab.root / "hf", steps_budget=2, **DEMO)


@pytest.mark.slow
def test_prepare_reads_parquet_and_a_saved_dataset(tmp_path, kilnlm):
    import datasets

    table = datasets.Dataset.from_dict({"text": ["ab", "c"]})
    table.to_parquet(tmp_path / "in.parquet")
    table.save_to_disk(tmp_path / "saved")
    for name in ("in.parquet", "saved"):
        out = tmp_path / "tokens" / name
        kilnlm("prepare", tmp_path / name, "--out", out, "--tokenizer=bytes", "--valid_fraction=0")
        assert open_shards(out / "train").read(0, 5).tolist() == [*b"ab", 256, *b"c", 256]


@pytest.mark.slow
def test_gpt2s_tokenizer():
    from kilnlm.tokenization import load_tokenizer

    assert load_tokenizer("gpt2").encode("Hello world").tolist() == [15496, 995]


@pytest.mark.slow
def test_an_lm_eval_task_is_scored(lab):
    (lab.root / "texts.jsonl").write_text('{"text": "def main():"}\n')
    task = {"task": "whole", "dataset_path": "json", "test_split": "test", "output_type": "loglikelihood_rolling"}
    task |= {"dataset_kwargs": {"data_files": {"test": str(lab.root / "texts.jsonl")}, "cache_dir": str(lab.root)}}
    task |= {"doc_to_text": "", "doc_to_target": "text", "metric_list": [{"metric": "bits_per_byte"}]}
    (lab.root / "whole.yaml").write_text(json.dumps(task))
    lab.run(eval_tasks=lab.root / "whole.yaml", steps_budget=1, **DEMO)
    assert 7 < lab.column("task/whole/bits_per_byte")[-1] < 9  # An untrained model guesses among 257 ids.


@pytest.mark.slow
def test_bm25_finds_the_document_that_a_question_names():
    from kilnlm.memory.baselines import _terms, import_bm25

    bm25s = import_bm25()
    index = bm25s.BM25()
    index.index(_terms(["Ada likes red", "Bob likes tan"], bm25s), show_progress=False)
    assert index.get_scores(_terms(["What does Bob like, if known?"], bm25s)[0]).argmax() == 1

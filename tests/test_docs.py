"""The commands of the README and of every page of docs/ work as written, at a small size.

Each page gets a fresh copy of the checkout, in which bash runs its `sh` blocks in order. `my_corpus/` and
`held_out.txt` stand for the reader's own text, and `fineweb-edu/` for the download of that data set.
A comment on the line before a block changes what is done with it:

    <!-- needs: a GPU -->      the block is left out; likewise `a cluster` and `a download`
    <!-- file: lr.yaml -->     the block, in any language, is saved under that name

Settings files are made smaller (see `shrink`), and a study has two sizes by default. A value on a command line is used
as it stands.
"""

import os
import pydoc_data.topics
import re
import shutil
import subprocess
import sys

import pytest
import yaml
from helpers import ROOT, warm_commands

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- (needs|file): ([^\n]*) -->\n+)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
NEEDS = ("a GPU", "a cluster", "a download")
SIZE_LIMITS = {"seq_len": 64, "micro_batch_size": 2, "grad_accumulation_steps": 2, "n_layers": 2, "sample_tokens": 8}
STEP_LIMITS = {"steps_budget": 20, "warmup_steps": 2, "cooldown_steps": 4, "batch_ramp_steps": 4}
STEP_LIMITS |= {"tokens_per_param": 0.05}

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def shrink(text, keep_steps):
    """The same settings with a narrow model, a small batch, two values of `lr` and of `seed`, and few steps."""
    settings = yaml.safe_load(text)
    if settings.get("mode") == "amortize":
        return text
    limits = dict(SIZE_LIMITS) if keep_steps else SIZE_LIMITS | STEP_LIMITS
    if "epochs" in settings:
        del settings["epochs"]
        settings["steps_budget"] = STEP_LIMITS["steps_budget"]
    if "tokens_budget" in settings:
        settings["tokens_budget"] = 1280  # Ten steps of the largest batch that is left.
    if "mixers" in settings:
        del limits["n_layers"]
    if "batch_size_start" not in settings:
        limits["batch_size"] = 2
    if settings.get("n_heads") == 12:  # With GPT-2's vocabulary, the width is what costs time.
        settings["n_heads"] = 2
    if isinstance(settings.get("n_heads"), int):
        limits["d_model"] = 8 * settings["n_heads"]
    for part in (settings, *settings.get("variants", [])):
        for name, value in part.items():
            if name in ("lr", "seed") and isinstance(value, list):
                part[name] = value[:2]
            elif name in limits and isinstance(value, int):
                part[name] = min(value, limits[name])
    has_data_variants = any("validset_path" in variant for variant in settings.get("variants", []))
    if has_data_variants:
        settings["variants"] = settings["variants"][:1]
    if "validset_path" in settings or has_data_variants:
        settings["valid_tokens"] = 512
    return yaml.safe_dump(settings, sort_keys=False)


def copy_checkout(folder, keep_steps):
    for name in ("kilnlm", "config", "examples", "slurm", "benchmarks"):
        shutil.copytree(ROOT / name, folder / name)
    for path in ROOT.glob("*.py"):
        shutil.copy2(path, folder)
    for path in folder.glob("*/*.yaml"):
        path.write_text(shrink(path.read_text(), keep_steps))


def write_readers_text(folder):
    paragraphs = list(dict.fromkeys("\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")))
    texts = ["\n\n".join(paragraphs[8 * number : 8 * number + 8]) for number in range(200)]
    (folder / "my_corpus").mkdir()
    for number, text in enumerate(texts):
        (folder / "my_corpus" / f"{number}.txt").write_text(text)
    write_fineweb(folder / "fineweb-edu", texts)
    (folder / "held_out.txt").write_text((ROOT / "LICENSE").read_text())


def write_fineweb(folder, texts):
    """The file names and columns of FineWeb-Edu's sample-10BT, as `hf download --local-dir` leaves them."""
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    others = dict.fromkeys(["id", "dump", "url", "file_path", "language"], "unused")
    others |= {"language_score": 0.9, "token_count": 1000, "score": 3.1, "int_score": 3}
    for part in (folder / "sample/10BT", folder / ".cache/huggingface/download/sample/10BT"):
        part.mkdir(parents=True)
    for number in range(5):
        name = f"sample/10BT/{number:03}_00000.parquet"
        parquet.write_table(arrow.Table.from_pylist([{"text": t} | others for t in texts[number::5]]), folder / name)
        (folder / ".cache/huggingface/download" / f"{name}.metadata").write_text("a commit, a checksum and a time")


@pytest.mark.slow
@every_page
def test_the_commands_run(page, tmp_path):
    text = page.read_text()
    keep_steps = bool(re.search(r"(resume_step|stop_at_step)=[\d$\[]", text))  # The page counts on certain steps.
    copy_checkout(tmp_path, keep_steps)
    write_readers_text(tmp_path)
    environment = os.environ | {
        "PATH": os.pathsep.join([str(warm_commands()), os.path.dirname(sys.executable), os.environ["PATH"]]),
        "PYTHONPATH": str(tmp_path),
        "PET_LOCAL_ADDR": "127.0.0.1",  # torchrun's --local-addr, since the host's name may not resolve.
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "HF_HUB_OFFLINE": "1",
    }
    for mark, value, language, body in BLOCK.findall(text):
        if mark == "file":
            (tmp_path / value).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / value).write_text(shrink(body, keep_steps) if language == "yaml" else body)
        elif language == "sh" and not mark:
            bash = ["bash", "-exo", "pipefail", "-c", body.replace("kilnlm compare ", "kilnlm compare --sizes 2 ")]
            subprocess.run(bash, cwd=tmp_path, env=environment, stdin=subprocess.DEVNULL, check=True, timeout=900)


@every_page
def test_no_commands_escape_the_test(page):
    text = page.read_text()
    blocks = BLOCK.findall(text)
    assert 2 * len(blocks) == len(re.findall(r"^ *```", text, re.MULTILINE)), "a block is indented or not closed"
    for mark, value, language, _ in blocks:
        assert language not in ("", "bash", "shell", "console"), "commands are marked as sh, and output as text"
        assert mark != "needs" or value in NEEDS


@every_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], target


@pytest.mark.parametrize("name", ["README.md", "docs/resuming.md", "docs/tutorial.md"])
def test_the_promise_of_an_exact_resume_names_what_a_gpu_needs(name):
    paragraphs = (ROOT / name).read_text().split("\n\n")
    promises = [text for text in paragraphs if re.search(r"is\s+(bit-identical|the same, bit for bit)", text)]
    assert promises and all("`deterministic=true`" in text for text in promises)

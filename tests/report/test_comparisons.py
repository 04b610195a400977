"""report --by and --baseline, on runs and tables whose losses are set by hand or come from a known law."""

import dataclasses
import itertools
import json
import re
import shutil
import statistics
import subprocess
from collections import defaultdict

import numpy as np
import pytest
import scipy
from helpers import shared_file
from matplotlib.colors import to_hex

from kilnlm.report.figures import figures
from kilnlm.report.findings import Question, report_on_runs, report_on_table
from kilnlm.report.formats import as_markdown, latex_text
from kilnlm.report.paper_table import other_scores, paper_table

ADAMW = Question(["optim"], {"optim": "adamw"})


@pytest.fixture
def plant(lab):
    """Write a run with this final loss, or one that diverged halfway if the loss is None."""
    lab.run("real", steps_budget=2, out_dir=lab.root)
    real = json.loads((lab.root / "real" / "summary.json").read_text())
    real["data"] |= {"n_rows": 10**6, "source_rows": {}, "scored": {"valid/web": "a" * 16, "valid/code": "b" * 16}}
    numbers = itertools.count()

    def plant(loss, steps=100, step_seconds=1.0, n_params=10_000, folder="", step_flops=1e6, scores=(), **changes):
        path = lab.out / folder / f"run{next(numbers)}"
        path.mkdir(parents=True)
        step = steps if loss else steps // 2
        summary = real | {"step": step, "tokens": 64 * step, "seconds": step_seconds * step, "flops": step_flops * step}
        summary["scores"] = {"valid/loss": loss} | dict(scores)
        summary |= {"valid/loss": loss, "train/loss": loss, "status": "finished" if loss else "diverged"}
        summary |= {"n_params": n_params, "n_active_params": n_params, "given": {"steps_budget": steps}}
        summary["settings"] = (
            real["settings"] | {"sampler_seed": changes.get("seed", 0), "steps_budget": steps} | changes
        )
        (path / "summary.json").write_text(json.dumps(summary))

    return plant


@pytest.fixture
def table(tmp_path, kilnlm):
    def table(header, rows, *flags, code=0):
        (tmp_path / "a.csv").write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
        output = kilnlm("report", tmp_path / "a.csv", "--json", *(flags or ["--baseline=optim=adamw"]), code=code)
        return output if code else json.loads(output)

    return table


def law(n_params, tokens):
    return 1.8 + 40 / n_params**0.34 + 30 / tokens**0.4


def plant_study(lab, plant):
    """What `compare` leaves: a grid on seed 0, three more seeds at its best, and a second budget for the baseline."""
    rng, folders = np.random.default_rng(0), {}
    variants = {
        "baseline": ({}, 0.002),
        "optim=muon": ({"optim": "muon"}, 0.016),
        "qk_norm=true": ({"qk_norm": True}, 0.004),
    }
    for size, (variant, (changes, best_lr)) in itertools.product(range(3), variants.items()):
        folder = f"{variant}/{size}"
        folders[folder] = {"variant": variant, "size": size}
        n_params, steps = 10_000 * 3**size, 100 * 3**size
        saving = (1.9, 1.5, 1.2)[size] if variant == "optim=muon" else 1
        runs = [(factor, 0, steps) for factor in (0.25, 0.5, 1, 2, 4)] + [(1, seed, steps) for seed in (1, 2, 3)]
        if variant == "baseline":
            runs += [(1, seed, 2 * steps) for seed in (1, 2, 3)]
        for factor, seed, length in runs:
            loss = (
                law(n_params, 64 * length * saving) + 0.01 * np.log2(factor) ** 2 + 0.01 * seed + rng.normal(0, 0.001)
            )
            settings = changes | {"lr": best_lr * factor, "seed": seed, "d_model": 16 * (size + 1)}
            plant(None if factor == 4 else loss, length, 1.0, n_params + len(changes), folder, **settings)
    (lab.out / "study.json").write_text(json.dumps({"format_version": 1, "tune": ["lr"], "folders": folders}))


@pytest.mark.plots
def test_each_optimizer_at_its_own_best_learning_rate(lab, plant, kilnlm):
    losses = {"adamw": {1e-3: 3.2, 2e-3: 3.02, 4e-3: 3.1}, "muon": {0.01: 3.1, 0.02: 3.0}, "sgd": {0.1: 3.5, 0.3: 3.6}}
    for optim, grid in losses.items():
        for lr, seed in itertools.product(grid, (0, 1)):
            plant(grid[lr] + 0.0401 * seed, optim=optim, lr=lr, seed=seed)
    found = json.loads(kilnlm("report", lab.out, "--baseline=optim=AdamW", "--json"))
    assert [(row["rank"], row["optim"], row["lr"], row["verdict"]) for row in found["rows"]] == [
        (1, "muon", 0.02, "undecided"),  # A finer grid could give AdamW the 0.02 that it is behind.
        (2, "adamw", 2e-3, None),
        (3, "sgd", 0.1, "worse"),
    ]
    assert [row["behind"] for row in found["rows"]] == pytest.approx([0, 0.02, 0.5])
    assert "so more seeds would not tell" in found["sentences"][0]
    assert [line.partition(" (")[2] for line in found["warnings"]] == [
        "optim=muon lr=0.02): add 0.04 and 0.08",
        "optim=sgd lr=0.1): add 0.0333 and 0.0111",
    ]
    assert (lab.out / "report_figures" / "tuning_lr.pdf").read_bytes().startswith(b"%PDF")
    assert "| 1 | muon | 0.02 | 3.020" in (lab.out / "report.md").read_text()
    page = (lab.out / "report.html").read_text()
    assert "Bonferroni" in page and page.count("<img") == page.count("<figcaption>") > 0
    assert "did you mean optim?" in kilnlm("report", lab.out, "--by=optimizer", code=2)
    assert "those that have: muon, adamw, sgd" in kilnlm("report", lab.out, "--baseline=optim=lion", code=2)


def test_a_study_is_judged_on_its_fresh_seeds_and_priced_at_every_size(lab, plant):
    plant_study(lab, plant)
    found = report_on_runs(lab.out, Question())
    content = json.loads(found.to_json())
    assert content["comparisons"] == json.loads(report_on_runs(lab.out, ADAMW).to_json())["comparisons"]
    muon = [one for one in content["comparisons"] if one["variant"] == "optim=muon"]
    assert [(one["verdict"], one["seeds"], one["best"], one["baseline_best"]) for one in muon] == [
        ("better", 3, {"lr": 0.016}, {"lr": 0.002})
    ] * 3
    for one, saving in zip(muon, (1.9, 1.5, 1.2), strict=True):
        assert one["saving_low"] < saving < one["saving_high"] and one["saving"] == pytest.approx(saving, abs=0.03)
    assert [one["verdict"] for one in content["comparisons"] if one not in muon] == ["undecided"] * 3
    assert content["trends"] == {"optim=muon": "shrinks", "qk_norm=true": "holds"} and not content["warnings"]
    assert {law["variant"] for law in content["power_laws"]} == {"baseline", "optim=muon", "qk_norm=true"}
    assert re.fullmatch(
        r"optim=muon is better at all 3 sizes; at 90k parameters and 57.6k tokens it is better by 0.02\d+ \(.*\) "
        r"and needs 1.\d\dx fewer tokens \(.*\); the saving shrinks as the model grows.",
        found.sentences[0],
    )
    colors = defaultdict(set)
    for _, figure, _ in figures(found):
        for line in figure.axes[0].lines:
            colors[line.get_label().partition(":")[0]].add(to_hex(line.get_color()))
    assert [len(colors[variant]) for variant in ("baseline", *content["trends"])] == [1, 1, 1]


def test_a_saving_comes_from_the_ideas_budgets_if_the_baseline_has_one(lab, plant):
    plant(law(1e4, 64 * 400), 400, optim="adamw")
    for steps in (100, 400, 1600):
        plant(law(1e4, 2 * 64 * steps), steps, step_seconds=1.25, optim="muon")
    plant(law(1e4, 64 * 300), 400, optim="sgd")
    muon, sgd = report_on_runs(lab.out, ADAMW).comparisons
    assert [muon.saving(cost)[0] for cost in ("tokens", "flops", "seconds")] == pytest.approx([2, 2, 1.6], rel=1e-3)
    assert muon.saving()[1:] == (None, None) and muon.verdict == "undecided" and not sgd.savings


def test_one_more_parameter_is_no_further_size(lab, plant):
    for width, extra in itertools.product((1, 2), (0, 1)):
        plant(
            law(width * 1e4, 6400) - extra / 100,
            n_params=width * 10_000 + extra,
            d_model=16 * width,
            rope_theta=1 + extra,
        )
    assert not report_on_runs(lab.out, Question()).power_laws
    assert len(report_on_runs(lab.out, Question(["rope_theta"], {"rope_theta": "1"})).comparisons) == 2


def test_the_sizes_of_pythia_share_a_law(lab, plant):
    for millions in (14, 70, 160):
        plant(law(1e6 * millions, 6400), n_params=10**6 * millions, model=f"pythia-{millions}m")
    ((fit, _),) = report_on_runs(lab.out, Question()).power_laws
    assert fit.b == pytest.approx(-0.34, abs=1e-3)


@pytest.mark.parametrize("paired", [True, False])
def test_a_plain_comparison_has_scipys_interval(table, paired):
    idea, baseline = np.random.default_rng(0).normal(3, 0.01, (2, 5))
    rows = [("adamw", seed, loss) for seed, loss in enumerate(baseline)]
    rows += [("muon", seed, loss) for seed, loss in enumerate(idea, 0 if paired else 10)]
    (one,) = table("optim,seed,loss", rows)["comparisons"]
    test = scipy.stats.ttest_rel(idea, baseline) if paired else scipy.stats.ttest_ind(idea, baseline, equal_var=False)
    assert (one["gap_low"], one["gap_high"]) == pytest.approx(tuple(test.confidence_interval()))
    assert one["n_params"] is None and one["saving"] is None and one["seeds_needed"] > 5


def test_a_setting_that_diverged_on_one_seed_cannot_win(table):
    rows = [("adamw", 0.1, seed, 3 + seed**2 / 997) for seed in range(3)]
    rows += [("muon", 0.1, seed, 2.9 + seed / 991) for seed in range(3)]
    rows += [("muon", 0.2, seed, loss) for seed, loss in enumerate((2.8, "NaN", 2.8))]
    rows += [("sgd", 0.1, seed, "nan") for seed in range(3)]
    found = table("optim,lr,seed,loss", rows)
    assert [(one["verdict"], one["best"]) for one in found["comparisons"]] == [("better", {"lr": 0.1}), ("worse", None)]
    assert found["sentences"][1] == "optim=sgd is worse: all its runs diverged."


def test_an_idea_that_changes_nothing_is_called_identical(table):
    found = table("optim,seed,loss", [(name, seed, 3 + seed / 7) for name in ("adamw", "same") for seed in range(3)])
    assert found["comparisons"][0]["verdict"] == "undecided" and "identical to the baseline" in found["sentences"][0]


def test_a_column_that_hides_variants_is_named(table):
    rows = [("adamw", "a", 0, 3.1), ("adamw", "b", 0, 3.2), ("muon", "a", 0, 3.0)]
    assert "Add --by corpus" in table("optim,corpus,seed,loss", rows, code=2)
    found = table("Optim,corpus,Seed,loss", rows, "--baseline=optim=adamw,corpus=b")
    assert {one["variant"]: round(one["gap"], 6) for one in found["comparisons"]} == {
        "optim=muon corpus=a": -0.2,
        "optim=adamw corpus=a": -0.1,
    }


def test_a_spreadsheets_table_gives_the_same_comparison(table, tmp_path, kilnlm):
    grid = itertools.product(("adamw", "muon"), (0.05, 0.1, 0.2), range(3))
    rows = [(name, decay, seed, 3 + abs(decay - 0.1) + len(name) / (7 + seed)) for name, decay, seed in grid]
    clean = table("optim,weight_decay,seed,loss", rows)["comparisons"]
    text = (tmp_path / "a.csv").read_text().translate(str.maketrans(",.", ";,")).replace("\n", "\r\n\r\n")
    (tmp_path / "a.csv").write_bytes(
        text.replace("optim;weight_decay", "Optim ;Weight decay").replace("muon;0,2", "Muon;0,2").encode("utf-8-sig")
    )
    assert json.loads(kilnlm("report", tmp_path / "a.csv", "--baseline=optim=adamw", "--json"))["comparisons"] == clean


def test_the_published_savings_of_optimizers():
    found = report_on_table(shared_file("optimizers_by_size.csv"), {}, ADAMW)
    # These come from AdamW's a D^-b + c at each size, inverted at the other optimizer's loss.
    expected = {"optim=muon": [1.34, 1.22, 1.25, 1.13], "optim=nadamw": [1.07, 1.05, 1.09, 1.05]}
    for variant, savings in expected.items():
        by_size = defaultdict(list)
        for one in found.comparisons:
            if one.variant == variant:
                by_size[one.baseline.size].append(one.saving()[0])
        assert [statistics.geometric_mean(own[:4]) for own in by_size.values()] == pytest.approx(savings, abs=0.03)
    assert (found.trends["optim=muon"], found.trends["optim=nadamw"]) == ("shrinks", "holds")


def test_text_stays_text_in_markdown_and_latex():
    text = "[x](y) <b>|\n\\input{z} 5% $_"
    assert as_markdown([["a"], [text]]).splitlines()[2] == r"| \[x\](y) \<b\>\| \\input{z} 5% \$\_ |"
    assert latex_text(text) == r"{[}x{]}(y) \textless{}b\textgreater{}\textbar{} \textbackslash{}input\{z\} 5\% \$\_"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_table_compiles_and_fits_a_page(lab, plant):
    plant_study(lab, plant)
    (lab.root / "a.csv").write_text("optim,loss\nadamw,3\n[é_\u03b1&#^~\\x%,2.9\n", encoding="utf-8")
    tables = [report_on_runs(lab.out, Question()), report_on_table(lab.root / "a.csv", {}, ADAMW)]
    body = "\n".join(f"\\noindent\n{paper_table(found).as_latex()}" for found in tables)
    (lab.root / "paper.tex").write_text(
        f"\\documentclass{{article}}\\begin{{document}}\n{body}\\end{{document}}", "utf-8"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper.tex"]
    subprocess.run(command, cwd=lab.root, check=True, capture_output=True)
    assert b"Overfull" not in (lab.root / "paper.log").read_bytes()


def three_seeds(plant, loss, steps=100, **changes):
    for seed in range(3):
        plant(loss + seed / 100 + seed**2 * loss / 1e4, steps, seed=seed, **changes)


def test_no_saving_rests_on_repeated_data(lab, plant):
    for optim, steps, worth in (("adamw", 100, 1), ("adamw", 200, 1), ("muon", 100, 1.5)):
        three_seeds(plant, law(1e4, 64 * steps * worth), steps, optim=optim)
    assert report_on_runs(lab.out, ADAMW).comparisons[0].saving()[0] == pytest.approx(1.5, abs=0.02)
    for path in lab.out.glob("*/summary.json"):  # Now 200 steps of 4 rows are more than one epoch.
        path.write_text(path.read_text().replace('"n_rows": 1000000', '"n_rows": 799'))
    found = report_on_runs(lab.out, ADAMW)
    assert (found.comparisons[0].verdict, found.comparisons[0].savings) == ("better", {})
    assert any("repeat their training data" in note for note in found.notes)


def test_a_larger_idea_has_its_own_size_and_its_saving_in_flops(lab, plant, kilnlm):
    for steps in (100, 200):
        three_seeds(plant, law(1e4, 64 * steps), steps, optim="adamw")
    three_seeds(plant, law(1e4, 64 * 150), optim="muon", n_params=50_000, step_flops=5e6)
    text = kilnlm("report", lab.out, "--baseline=optim=adamw")
    assert re.search(
        r"1\.[45]\dx fewer tokens .* and 3\.3\dx more FLOPs .*it has 50k parameters to the baseline's 10k", text
    )
    assert "muon (50k parameters)" in (lab.out / "report.tex").read_text()


def test_a_worse_idea_is_not_said_to_save(lab, plant):
    for width, (optim, steps, worth) in itertools.product(
        (1, 2, 4), (("adamw", 100, 1), ("adamw", 200, 1), ("sgd", 100, 0.7))
    ):
        three_seeds(
            plant, law(1e4 * width, 64 * steps * worth), steps, n_params=10**4 * width, d_model=16 * width, optim=optim
        )
    (sentence,) = report_on_runs(lab.out, ADAMW).sentences
    assert sentence.startswith("optim=sgd is worse at all 3 sizes") and "x more tokens" in sentence
    assert sentence.endswith("it stays as far behind as the model grows.") and "saving" not in sentence


def test_the_sentence_names_the_judged_set_and_any_score_that_got_worse(lab, plant):
    for seed, (optim, gap) in itertools.product(range(3), {"adamw": 0, "muon": 0.5}.items()):
        noise = seed * len(optim) / 997
        scores = {"valid/web/loss": 3 - gap + noise, "valid/code/loss": 2 + gap + noise}
        scores["valid/accuracy"] = 0.2 + gap + noise
        plant(scores["valid/web/loss"], optim=optim, seed=seed, scores=scores)
    found = report_on_runs(lab.out, ADAMW)
    assert re.fullmatch(r".* is better in valid/web/loss by [^;]*; it is behind in valid/code/loss.", *found.sentences)
    assert {row[2] for row in other_scores(found)[1:]} == {"valid/code/loss", "valid/accuracy"}


def test_the_average_is_judged_under_either_name(lab, plant):
    for seed, lr in itertools.product(range(2), (0.1, 0.2)):
        plant(3 + lr + seed, lr=lr, seed=seed, ema_decay=0.9, scores={"valid/ema_loss": 2 - lr + seed / 997})
    for metric in ("valid/loss", "valid/ema_loss"):
        best = report_on_runs(lab.out, Question(metric=metric)).rows[0]
        assert (best["lr"], best[metric]) == (0.2, pytest.approx(1.8 + 0.5 / 997))


def test_other_scores_leave_out_the_tuning_seed_and_have_an_interval(lab, plant):
    accuracies = {"adamw": [0.9, 0.5, 0.52, 0.51], "muon": [0.1, 0.6, 0.61, 0.63]}
    for optim, own in accuracies.items():
        for lr, seed in [(0.1, 0), (0.4, 0), *((0.2, seed) for seed in range(4))]:
            loss = 3 + abs(lr - 0.2) + seed**2 / 997 - len(optim) * seed / 991
            plant(loss, optim=optim, lr=lr, seed=seed, scores={"valid/accuracy": own[seed] - 5 * abs(lr - 0.2)})
    (one,) = json.loads(report_on_runs(lab.out, ADAMW).to_json())["comparisons"]
    test = scipy.stats.ttest_rel(accuracies["muon"][1:], accuracies["adamw"][1:])
    assert list(one["scores"]["valid/accuracy"].values()) == pytest.approx([0.31 / 3, *test.confidence_interval()])

    found = json.loads(report_on_runs(lab.out, dataclasses.replace(ADAMW, metric="valid/accuracy")).to_json())
    (one,) = found["comparisons"]
    assert one["best"] == {"lr": 0.2} and one["gap_low"] < one["gap"] == pytest.approx(0.31 / 3)
    assert {row["optim"]: row["rank"] for row in found["rows"]} == {"muon": 1, "adamw": 2}

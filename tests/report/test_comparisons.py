"""report --by and --baseline, on runs whose losses are set by hand."""

import itertools
import json

import pytest

from kilnlm.report.formats import as_latex, as_markdown


@pytest.fixture
def plant(lab):
    """Write a finished run. `curve` is its validation losses, at even distances."""
    lab.run("real", steps_budget=2, out_dir=lab.root)
    real = json.loads((lab.root / "real" / "summary.json").read_text())

    def plant(curve, steps=100, cost=1.0, **changes):
        (path := lab.out / f"run{len(list(lab.out.glob('run*')))}").mkdir(parents=True)
        rows = [{"step": steps * (i + 1) // len(curve), "valid/loss": x, "train/loss": x} for i, x in enumerate(curve)]
        rows = [
            row | {"tokens": 64 * row["step"], "seconds": cost * row["step"], "flops": 1e6 * row["step"]}
            for row in rows
        ]
        own = {"settings": real["settings"] | changes | {"steps_budget": steps}, "given": {"steps_budget": steps}}
        (path / "summary.json").write_text(json.dumps(real | rows[-1] | own))
        (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    return plant


def test_each_optimizer_at_its_own_best_rate(lab, plant, kilnlm):
    losses = {"adamw": {1e-3: 3.2, 2e-3: 3.02, 4e-3: 3.1}, "muon": {0.01: 3.1, 0.02: 3.0}, "sgd": {0.1: 3.5, 0.3: 3.6}}
    for optim, grid in losses.items():
        for lr, seed in itertools.product(grid, (0, 1)):
            plant([grid[lr] + 0.04 * seed], optim=optim, lr=lr, seed=seed)
    found = json.loads(kilnlm("report", lab.out, "--by=optim", "--json"))
    assert [(row["optim"], row["lr"], row["difference"]) for row in found["rows"]] == [
        ("muon", 0.02, "within the spread"),
        ("adamw", 2e-3, "within the spread"),
        ("sgd", 0.1, "beyond the spread"),
    ]
    assert [row["behind"] for row in found["rows"]] == pytest.approx([0, 0.02, 0.5])
    assert [line.partition(" (")[2] for line in found["warnings"]] == [
        "optim=muon lr=0.02): add 0.04 and 0.08",
        "optim=sgd lr=0.1): add 0.0333 and 0.0111",
    ]
    assert (lab.out / "report_figures" / "final_loss_by_lr.pdf").read_bytes().startswith(b"%PDF")
    assert "| 1 | muon | 0.02 | 3.0200 | 0.0283 |" in (lab.out / "report.md").read_text()
    assert "did you mean optim?" in kilnlm("report", lab.out, "--by=optimizer", code=2)
    assert "those that have: muon, adamw, sgd" in kilnlm("report", lab.out, "--baseline=optim=lion", code=2)


def test_savings_come_from_finished_runs_where_there_are_some(lab, plant, kilnlm):
    plant([4.0, 3.0], 400, optim="adamw")
    for steps, loss in ((100, 3.2), (400, 2.8)):
        plant([2.0, loss], steps, cost=1.25, optim="muon")
    plant([3.5, 3.0, 2.9, 2.8], 400, optim="nadamw")
    plant([3.5, 3.1], 400, optim="sgd")
    rows = json.loads(kilnlm("report", lab.out, "--baseline=optim=AdamW", "--json"))["rows"]
    found = {row["optim"]: [row[f"{cost} saving"] for cost in ("tokens", "flops", "seconds")] for row in rows[1:]}
    assert found["muon"] == pytest.approx([2, 2, 1.6]) and found["nadamw"] == pytest.approx([2, 2, 2])
    assert found["adamw"] == [1, 1, 1] and found["sgd"] == [None] * 3
    assert [(row["optim"], row["saving from"]) for row in rows] == [
        ("muon", "no baseline at this budget"),
        ("muon", "finished runs"),
        ("nadamw", "estimate: mid-schedule"),
        ("adamw", "the baseline"),
        ("sgd", "never reached"),
    ]


def test_text_stays_text_in_markdown_and_latex():
    rows = [["a"], ["[x](y) <b>|\n\\input{z} 5% $_"]]
    assert as_markdown(rows).splitlines()[2] == r"| \[x\](y) \<b\>\| \\input{z} 5% \$\_ |"
    assert as_latex(rows).splitlines()[4] == (
        r"{[}x{]}(y) \textless{}b\textgreater{}\textbar{} \textbackslash{}input\{z\} 5\% \$\_ \\"
    )

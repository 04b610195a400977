"""Tables of runs as people save them. The losses come from known laws, so the right fit is known too."""

import itertools
import json

import pytest
from helpers import shared_file

from kilnlm.report.table_file import read_table

SIZES = [125_000, 250_000, 500_000, 1_000_000, 2_000_000]
RUNS = [(size, round(2 + 100 * size**-0.35, 6)) for size in SIZES]
GRID = [
    (n, d, round(1.8 + 400 / n**0.34 + 2000 / d**0.37, 7))
    for n, d in itertools.product((20e6, 60e6, 180e6), (0.4e9, 1.2e9, 3.6e9))
]


@pytest.fixture
def report(tmp_path, kilnlm):
    def report(text, *flags, code=0):
        (tmp_path / "a.csv").write_bytes(text.encode())
        found = kilnlm("report", tmp_path / "a.csv", "--json", *flags, code=code)
        return found if code else json.loads(found)

    return report


def lines(form, rows=RUNS):
    return "".join(form.format(*row) + "\n" for row in rows)


PLAIN = "params,loss\n" + lines("{},{}")
NAMED = "name,params,loss\n" + lines("run {0},{0},{1}")
MEAN = sum(loss for _, loss in RUNS) / 5


@pytest.mark.parametrize(
    "text",
    [
        "Loss by size, March, 2024, all runs\n\n" + PLAIN,
        "\ufeffMy runs\r\nLoss; Params ;note\r\n\r\n;;\r\n" + lines("{1};{0}\r"),
        "params,loss\n" + lines('"{:,}",{}'),
        "params;loss\n" + lines("{};{}").replace(".", ","),
        "params;loss\n" + lines("{:,};{}").translate(str.maketrans(",.", ".,")),
        "params\tloss\n" + lines("{:,}\t{}").replace(",", "\u202f"),
        "params,loss\n" + lines("{:g}k,{}", [(size / 1000, loss) for size, loss in RUNS]),
        "hidden_size,loss\n" + lines("{},{}"),
        PLAIN + PLAIN,
        NAMED + "Total,3875000,15.2\n",
        NAMED + f"Average:,775000,{MEAN}\n",
        PLAIN + f"Average,{MEAN}\n",
    ],
)
def test_every_spelling_gives_the_same_law(report, text):
    found = report(text)
    assert found["power_laws"][0]["b"] == pytest.approx(-0.35, abs=1e-4)
    assert {(row.get("n_params") or row["size"], row["loss"]) for row in found["rows"]} == set(RUNS)


def test_rows_without_a_loss_are_left_out_and_counted(report):
    found = report(PLAIN + "4000000,\n8000000,NaN\n16000000,#N/A\n")
    assert len(found["rows"]) == 5 and "left out 3 row(s) with no loss: line 7, 8, 9" in found["notes"]


def test_a_variant_named_mean_is_no_summary(report):
    assert len(report("pooling,params,loss\n" + lines("mean,{},{}"))["rows"]) == 5


def test_units_in_the_header_give_the_true_optimum(report):
    found = report(
        "Params (M),Tokens (B),loss\n" + lines("{:g},{:g},{}", [(n / 1e6, d / 1e9, x) for n, d, x in GRID]),
        "--flops=1e20",
    )
    best = (0.34 * 400 / (0.37 * 2000) * (1e20 / 6) ** 0.37) ** (1 / 0.71)
    assert found["laws"]["loss"]["optimal"][0]["n_params"] == pytest.approx(best, rel=0.01)
    assert found["notes"][0] == (
        "columns: n_params is 'Params (M)' times 1,000,000, tokens is 'Tokens (B)' times 1,000,000,000, loss is 'loss'"
    )


def test_a_clash_is_named_and_column_settles_it(report):
    text = "params,train_loss,val_loss\n" + lines("{0},{0},{1}")
    assert "'train_loss' and 'val_loss' could each be the loss" in report(text, code=2)
    found = report(text, "--column", "loss=val_loss")
    assert found["power_laws"][0]["b"] == pytest.approx(-0.35, abs=1e-4)
    assert found["notes"][0].endswith("not used: 'train_loss'")
    unnamed = report("a,b,c d\n" + lines("1,{},{}"), "--column=n_params=b", "--column=loss=C D")
    assert unnamed["power_laws"][0]["b"] == found["power_laws"][0]["b"]
    assert "has no column 'test_loss'" in report(text, "--column=loss=test_loss", code=2)
    assert "--column takes ROLE=NAME" in report(text, "--column=width=params", code=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hidden_size,tokens,loss\n" + lines("{:.0f},{},{}", [(n**0.5, d, x) for n, d, x in GRID]), "'hidden_size'"),
        ("size,tokens,loss\n" + lines("{:.0f},{},{}", [(n**0.5, d, x) for n, d, x in GRID]), "differ in 'size'"),
        ("params,tokens,loss\n" + lines("{},{},{}", [(n / 1e6, d, x) for n, d, x in GRID]), "'params' goes down to 20"),
        (NAMED + f"Gesamt,775000,{MEAN:.2f}\n", "line 7 holds the sums or means"),
        (PLAIN + f"3875000,{5 * MEAN}\n", "line 7 holds the sums or means"),
        ("width,depth,loss\n1,2,3", "--column size=NAME"),
        ("params,loss,loss\n1,2,3", "several columns named 'loss'"),
        ('size,loss\n"1,5",3.5', "line 2: size is '1,5'"),
        ("size,loss\n1,000,3.5", "line 2: more cells"),
        ('size,loss,note\n1,3,"open\n2,2,x', "not a CSV file"),
        ("size,loss\n1,3\n2,2.5", "at least 3"),
        ("size,loss\n1,1\n2,2\n4,4\n8,8", "no fit"),
        ("size,loss\n", "at least 3"),
        ("", "needs one column"),
    ],
)
def test_what_is_unclear_is_refused(report, text, message):
    assert message in report(text, code=2)


def test_columns_are_known_by_their_whole_names_and_the_others_are_kept(tmp_path):
    header = "N;Training Tokens;Learning rate;Batch size;Val loss;loss std;min_lr;optim"
    (tmp_path / "a.csv").write_text(f"{header}\n1;2;3;4;5;6;7;muon\n")
    table = read_table(tmp_path / "a.csv")
    assert table.rows == [{"n_params": 1, "tokens": 2, "lr": 3, "batch": 4, "loss": 5}]
    assert table.others == [{"loss std": "6", "min_lr": "7", "optim": "muon"}]


def test_a_table_of_seeds_is_read_whole():
    table = read_table(shared_file("speedrun_seeds.csv"))
    assert len(table.rows) == 476 and len({row["recipe"] for row in table.others}) == 33

"""Summaries of earlier releases, as today's readers see them."""

import json

import pytest
from helpers import ROOT

from kilnlm.experiment.run_files import read_summary
from kilnlm.experiment.upgrade import with_seconds

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.mark.parametrize(("release", "format_version"), [("0e5d0f6", 1), ("6e0b9da", 2)])
def test_a_branch_knows_its_format_its_parent_and_its_settings_as_written(release, format_version):
    run = FIXTURES / release / "runs" / "branch"
    stored, summary = json.loads((run / "summary.json").read_text()), read_summary(run)
    assert summary["began_in_format"] == format_version
    assert [ancestor["step"] for ancestor in summary["ancestry"]] == [stored["parent"]["step"]]
    assert "exp_name" not in summary["ancestry"][0]
    assert summary["given"]["warmup_steps"] == stored["given_warmup"]


def test_missing_seconds_follow_from_the_logged_speeds():
    rows = [{"tokens": 100, "tokens_per_s": 50.0}, {"tokens": 400, "tokens_per_s": 100.0}, {"tokens": 500}]
    assert [row["seconds"] for row in with_seconds([*rows, {"tokens": 600, "seconds": 9.0}])] == [2, 5, 5, 9]

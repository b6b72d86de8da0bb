"""Whatever an earlier release stored still opens, resumes and answers as it did."""

from pathlib import Path

import pytest
from support.formats import RUNS, USES, expected_of, unpack
from support.scripts import read_log, run_here

EXPECTED = {release: expected_of(release) for release in ("b447080", "a35dc10", "c1ed495")}
STORED = [(release, use) for release, uses in EXPECTED.items() for use in uses]


@pytest.mark.parametrize(("release", "use"), STORED)
def test_a_stored_thing_opens_and_goes_on(release, use):
    unpack(release)
    expected = EXPECTED[release][use]
    assert len(expected) > 1
    close = [v if isinstance(v, str) else pytest.approx(v, rel=1e-3, abs=1e-5) for v in expected]
    assert USES[use]() == close
    assert not list(Path().glob("*/set-aside-*"))


@pytest.mark.parametrize(
    ("release", "name"),
    [(r, use.removesuffix("-checkpoint")) for r, use in STORED if use.endswith("-checkpoint")],
)
def test_a_stored_config_repeats_its_run_with_every_metric(release, name):
    unpack(release)
    assert run_here(RUNS[name], config=f"{name}/config.yaml", output_dir="again") == 0
    for now, then in zip(read_log("again"), read_log(name), strict=True):
        assert {key: now[key] for key in then} == pytest.approx(then, rel=2e-3, abs=1e-5)

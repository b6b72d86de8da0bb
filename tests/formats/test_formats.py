"""Whatever an earlier release stored still opens, and gives the numbers that it gave."""

import json
import tarfile
from pathlib import Path

import pytest
from support.formats import USES

from byolkit.stamps import FORMAT_VERSION


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_format_opens_and_goes_on(version, use):
    with tarfile.open(Path(__file__).with_name(f"v{version}.tar.xz")) as archive:
        archive.extractall(filter="data")
    expected = json.loads(Path("expected.json").read_text())[use]
    assert len(expected) > 1
    assert USES[use]() == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert not list(Path().glob("*/set-aside-*"))

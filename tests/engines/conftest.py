import pytest

import qconvert
from tools.conformance.headers import read_outlines, write_hollow


@pytest.fixture(scope="session")
def outlines():
    return read_outlines()


@pytest.fixture
def plan(tmp_path, outlines):
    """Gives the dry run of a conversion of one of the conformance run's sources."""

    def dry_run(source, scheme, **options):
        return qconvert.quantize(write_hollow(outlines[source], tmp_path / "hollow"), scheme, dry_run=True, **options)

    return dry_run

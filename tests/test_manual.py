import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.examples import blocks_of

ROOT = Path(__file__).parent.parent
PAGES = [page for page in [ROOT / "README.rst", *ROOT.glob("docs/*.rst")] if any(blocks_of(page))]


@pytest.mark.once
@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_the_examples_run(page, server):
    command = [sys.executable, "-m", "tests.support.examples", str(page), str(server.port)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

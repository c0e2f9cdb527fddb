"""`python3 -m tests.fuzz.replay TARGET` runs a fuzz target of the default build on each seed."""

import subprocess
import sys
import tempfile

from tests.fuzz import seeds
from tests.support.program import BUILD

target = sys.argv[1]
with tempfile.TemporaryDirectory() as folder:
    subprocess.run([BUILD / "tests" / f"fuzz_{target}", *seeds.write(target, folder)], check=True)

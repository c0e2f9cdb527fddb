"""Runs the named unittest cases for CTest: exit status 77 says that all of them were skipped."""

import sys
import unittest

from tests.support.program import hide_gpus

hide_gpus()
result = unittest.main(module=None, exit=False, verbosity=2).result
if not result.wasSuccessful():
    sys.exit(1)
sys.exit(77 if result.skipped and len(result.skipped) >= result.testsRun else 0)

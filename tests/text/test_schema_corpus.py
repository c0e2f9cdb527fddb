"""The schema compiler on 300 schemas of JSONSchemaBench, with their valid and invalid instances."""

import unittest

from tests.text.schemas import CORPUS_FILE, answers, as_text, corpus


@unittest.skipUnless(CORPUS_FILE.exists(), f"there is no {CORPUS_FILE}")
class Corpus(unittest.TestCase):
    def test_schemas_compile_and_tell_valid_from_invalid(self):
        rows = corpus()
        jobs = [row | {"texts": [as_text(test["data"]) for test in row["tests"]]} for row in rows]
        errors, accepted, refused = [], [], []
        for row, answer in zip(rows, answers(jobs, sanitized=False), strict=True):
            if "error" in answer:
                errors.append(answer["error"])
                continue
            for test, matched in zip(row["tests"], answer["matches"], strict=True):
                if matched != test["valid"]:
                    (accepted if matched else refused).append(row["name"])
        self.assertEqual([error for error in errors if '"uniqueItems"' not in error], [])
        self.assertLessEqual(len(errors), 5)
        self.assertEqual(accepted, [])
        # These have their properties in another order than the schema's.
        self.assertLessEqual(len(refused), 12, refused)

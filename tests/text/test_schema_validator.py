"""Compares compiled schemas with the jsonschema package. Needs LOCKSTEP_THOROUGH."""

import importlib.util
import itertools
import json
import random
import unittest
from decimal import Decimal
from fractions import Fraction

from tests.support.program import only_if_thorough
from tests.text.schema_cases import CASES
from tests.text.schemas import CORPUS_FILE, answers, as_text, corpus

NAMES = ["a", "b", "ab"]
SCALARS = [None, True, False, 0, 1, 2, 6, -1, 1.5, "", "a", "b", "ab", "bab"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
# The cases that are not in draft 2020-12, and do not say so.
DIALECTS = {"nullable", "draft 4 bounds", "older tuple"}


def validator(schema):
    """Returns a function that says whether a JSON text is valid. It computes without rounding."""
    import jsonschema

    def exact(text):
        value = Fraction(Decimal(text))
        return int(value) if value.denominator == 1 else value

    draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    checker = draft(json.loads(json.dumps(schema), parse_float=exact))
    return lambda text: checker.is_valid(json.loads(text, parse_float=exact))


def random_value(generator, depth=2):
    kind = generator.randrange(3) if depth else 0
    count = generator.randrange(4 if depth == 2 else 2)
    if kind == 1:
        return [random_value(generator, depth - 1) for _ in range(count)]
    if kind == 2:
        return {name: random_value(generator, depth - 1) for name in generator.sample(NAMES, count)}
    return generator.choice(SCALARS)


def random_schema(generator, depth=3, is_member=False):
    choice = generator.choice

    def same():
        return random_schema(generator, depth - 1, is_member)

    def member():
        return random_schema(generator, depth - 1, True)

    def several(make):
        return lambda: [make() for _ in range(generator.randint(1, 3))]

    def names():
        return generator.sample(NAMES, generator.randint(1, 2))

    makers = {
        "type": lambda: generator.sample(TYPES, generator.randint(1, 4)),
        "enum": several(lambda: random_value(generator)),
        "required": names,
        "pattern": lambda: choice(["^a", "b", "^.?$"]),
        "multipleOf": lambda: choice([2, 3, 0.5]),
        "dependentRequired": lambda: {choice(NAMES): names()},
    }
    for keyword in (
        "minimum",
        "exclusiveMaximum",
        "minLength",
        "maxLength",
        "minItems",
        "maxItems",
    ):
        makers[keyword] = lambda: generator.randrange(3)
    makers["minProperties"] = makers["maxProperties"] = lambda: generator.randrange(3)
    if is_member:
        makers["$ref"] = lambda: "#"
    if depth and generator.random() < 0.8:
        makers = {key: makers[key] for key in generator.sample(list(makers), 4)}
        makers |= dict.fromkeys(["allOf", "anyOf", "oneOf"], several(same))
        makers |= dict.fromkeys(["not", "if", "propertyNames"], same)
        makers |= dict.fromkeys(["items", "contains", "additionalProperties"], member)
        makers["unevaluatedProperties"] = member
        makers["prefixItems"] = several(member)
        makers["properties"] = lambda: {name: member() for name in names()}
        makers["patternProperties"] = lambda: {choice(["^a", "b$"]): member()}
    if generator.random() < 0.1:
        return choice([True, False])
    schema = {key: makers[key]() for key in generator.sample(list(makers), generator.randint(1, 3))}
    return schema | ({"then": same(), "else": same()} if "if" in schema else {})


def orders(value):
    """Returns the value's texts with its outermost members in each order."""
    if not isinstance(value, dict):
        return [as_text(value)]
    return [as_text(dict(items)) for items in itertools.permutations(value.items())]


@only_if_thorough
@unittest.skipUnless(importlib.util.find_spec("jsonschema"), "jsonschema is not installed")
class Validator(unittest.TestCase):
    def check_samples(self, schemas):
        jobs = [{"schema": schema, "samples": 20} for schema in schemas]
        for schema, answer in zip(schemas, answers(jobs, sanitized=False), strict=True):
            is_valid = validator(schema)
            with self.subTest(as_text(schema)[:300]):
                self.assertEqual([t for t in answer.get("samples", []) if not is_valid(t)], [])

    def test_texts_from_the_written_cases_are_valid(self):
        self.check_samples([case[0] for name, case in CASES.items() if name not in DIALECTS])

    @unittest.skipUnless(CORPUS_FILE.exists(), f"there is no {CORPUS_FILE}")
    def test_texts_from_the_corpus_are_valid(self):
        self.check_samples([row["schema"] for row in corpus()])

    def test_random_schemas(self):
        generator = random.Random(1)
        schemas = [random_schema(generator) for _ in range(1500)]
        values = SCALARS + [random_value(generator) for _ in range(40)]
        texts = [text for value in values for text in orders(value)]
        jobs = [{"schema": schema, "texts": texts, "samples": 10} for schema in schemas]
        valid_count = refused_count = 0
        for schema, answer in zip(schemas, answers(jobs), strict=True):
            error = answer.get("error", "")
            if "cannot be" in error or "leads back" in error:
                continue
            is_valid = validator(schema)
            matched = set(itertools.compress(texts, answer.get("matches", [])))
            with self.subTest(as_text(schema)):
                self.assertEqual([t for t in answer.get("samples", []) if not is_valid(t)], [])
                for value in values:
                    valid, accepted = is_valid(as_text(value)), bool(matched & set(orders(value)))
                    if isinstance(value, dict) and valid:
                        # Members that the schema does not name count only once towards a minimum.
                        valid_count += 1
                        refused_count += not accepted
                    else:
                        self.assertEqual(accepted, valid, value)
        self.assertLess(refused_count, valid_count / 100)

"""The schema compiler: keywords, numbers, white space, the notations of tool calls, and limits."""

import functools
import json
import operator
import random
import unittest
from decimal import Decimal
from fractions import Fraction

from tests.text.schema_cases import CASES, CLOSED, ERRORS, INTEGER, NUMBER, STRING, record, ref
from tests.text.schemas import answers, as_text


class Matching(unittest.TestCase):
    def check(self, cases, **how):
        """Each case has a job, the texts that must match, and texts that must not."""
        jobs = [job | {"texts": allowed + refused} for job, allowed, refused in cases]
        for (job, allowed, refused), answer in zip(cases, answers(jobs, **how), strict=True):
            with self.subTest(str(job)[:200]):
                self.assertNotIn("error", answer)
                matches = zip(allowed + refused, answer["matches"], strict=True)
                self.assertEqual([text for text, matched in matches if matched], allowed)

    def check_errors(self, errors, **how):
        jobs = [{"schema": schema} for schema, _ in errors]
        for (_, words), answer in zip(errors, answers(jobs, **how), strict=True):
            with self.subTest(words):
                self.assertIn(words, answer.get("error", "no error"))


class Keywords(Matching):
    def test_values_match_if_they_are_valid_in_any_usual_layout(self):
        layouts = [as_text, json.dumps]
        layouts += [functools.partial(json.dumps, indent=indent) for indent in (2, "\t")]
        layouts += [functools.partial(json.dumps, separators=",:")]

        def texts(values):
            return [layout(value) for value in values for layout in layouts]

        self.check([({"schema": s}, texts(yes), texts(no)) for s, yes, no in CASES.values()])

    def test_errors_name_the_keyword_and_its_path(self):
        self.check_errors(ERRORS)

    def test_text_is_json_and_cannot_be_padded(self):
        malformed = ["[1,]", "[,1]", '{"a":1,}', "01", "1.", "-", '"\n"', '"\\x"', '"\\ud800"', ""]
        padded = [" 1", "1 ", "[  1]", "[\n\n1]", f"[\n{' ' * 65}1]", "1" * 21, "0." + "1" * 21]
        self.check([({"schema": {}}, [f"[\n{' ' * 64}1]", "1" * 20], malformed + padded)])

    def test_an_escaped_key_is_still_that_property(self):
        schema = {"properties": {"é/": INTEGER}}
        self.check([({"schema": schema}, ['{"\\u00E9\\/":1}'], ['{"\\u00e9\\/":""}'])])

    def test_a_number_cannot_round_to_an_exclusive_bound(self):
        schema = NUMBER | {"exclusiveMinimum": 0, "exclusiveMaximum": 1}
        allowed = ["0.999999999999999", "0.00000000000000000001"]
        self.check([({"schema": schema}, allowed, ["0.99999999999999999", "0.0", "-0", "1e0"])])

    def test_ranges_and_multiples_agree_with_exact_arithmetic(self):
        generator = random.Random(1)
        tests = {
            "minimum": operator.ge,
            "maximum": operator.le,
            "exclusiveMinimum": operator.gt,
            "exclusiveMaximum": operator.lt,
            "multipleOf": lambda value, step: value % step == 0,
        }

        def number():
            digits = generator.randint(-150, 150) if generator.random() < 0.9 else 0
            return Decimal(digits).scaleb(generator.randint(-3, 2))

        cases = []
        for _ in range(150):
            keyword = generator.choice(list(tests))
            limit = abs(number()) or Decimal(1) if keyword == "multipleOf" else number()
            near = [limit + Decimal(sign).scaleb(-i) for sign in (-1, 0, 1) for i in range(-1, 5)]
            values = near + [limit * i for i in range(-9, 9)] + [number() for _ in range(30)]
            allowed, refused = [], []
            for value in values:
                holds = tests[keyword](Fraction(value), Fraction(limit))
                (allowed if holds else refused).append(f"{value or Decimal(0):f}")
            # Without the constant, a step of 3 would leave integers, which have no fraction.
            schema = {"anyOf": [NUMBER | {keyword: float(limit)}, {"const": 0.123456}]}
            cases.append(({"schema": schema}, allowed, refused))
        self.check(cases)


class Notations(Matching):
    SCHEMA = {
        "$defs": {"unit": {"enum": ["c", "f"]}},
        "properties": {
            "city": STRING,
            "Unit": ref("unit"),
            "days": {"type": ["array", "null"], "items": record(on=STRING)},
        },
        "required": ["city"],
        "additionalProperties": INTEGER,
    }

    def check_notation(self, notation, allowed, refused):
        self.check([({"schema": self.SCHEMA, "notation": notation}, allowed, refused)])

    def test_json_arguments_are_an_object(self):
        self.check_notation({}, ['{"city": "a"}'], ["1", "{}"])
        (answer,) = answers([{"schema": STRING, "notation": {}}])
        self.assertEqual(answer["error"], "the schema allows no object")

    def test_arguments_between_tags(self):
        def tags(**values):
            return ";".join(f"<p={key}>\n{value}\n</p>" for key, value in values.items())

        notation = {"before_key": "<p=", "before_value": ">\n", "after_value": "\n</p>"}
        self.check_notation(
            notation | {"separator": ";", "python_constants": True},
            [
                tags(city='"a"\n<p>', Unit="c", days='[{"on": "x"}]', more=1),
                tags(city="", days="None"),
                tags(city="a", days="null"),
            ],
            [
                "",
                tags(city="a</p>"),
                tags(city="a", Unit='"c"'),
                tags(city="a", days='[{"on": "</p>"}]'),
                tags(city="a", **{"a>b": 1}),
            ],
        )

    def test_keyword_arguments(self):
        notation = {"before_key": "", "before_value": "=", "separator": ", "}
        self.check_notation(notation, ['city="a\\n", Unit="c"'], ["city=a", 'city="a", '])

    def test_bare_keys_and_raw_strings(self):
        self.check_notation(
            {"quote": "<q>", "sorted_keys": True, "python_constants": True},
            ['{city:<q>"\n<q>,days:[{on:<q><q>}],Unit:<q>c<q>,more:1}', "{city:<q><q>,days:None}"],
            ["{city:<q>a<q>b<q>}", "{city: <q>a<q>}", "{city:<q><q>,Unit:<q>c<q>,days:[]}"],
        )


class Limits(Matching):
    def test_large_schemas_compile(self):
        names = [f"name_{i}" for i in range(10_000)]
        optional = {"properties": dict.fromkeys(names[:2000], INTEGER)}
        tagged = [record(kind={"const": name}, value=STRING) for name in names[:500]]
        merged = [{"properties": {name: INTEGER}} for name in names[:1000]]
        doubling = {f"d{i}": record(a=ref(f"d{i + 1}"), b=ref(f"d{i + 1}")) for i in range(1000)}
        cases = [
            ({"enum": names}, "name_9999", "name_10000"),
            ({"oneOf": [{"const": name} for name in names[:3000]]}, "name_7", "name_3000"),
            (optional, {"name_5": 1, "name_1999": 1, "x": ""}, {"name_1999": ""}),
            ({"oneOf": tagged}, {"kind": "name_499", "value": ""}, {"kind": "name_499"}),
            ({"allOf": merged}, {"name_0": 1, "name_999": 1}, {"name_999": ""}),
            ({"$defs": doubling | {"d1000": {}}, "items": ref("d0")}, [], [{}]),
            ({"maxLength": 2**40, "maxItems": 10**9, "minItems": 2}, [1, "a"], [1]),
        ]
        self.check(
            [({"schema": s}, [as_text(yes)], [as_text(no)]) for s, yes, no in cases],
            sanitized=False,
        )

    def test_schemas_past_a_limit_are_refused(self):
        chain = {f"d{i}": ref(f"d{i + 1}") for i in range(1000)}
        choices = [{"anyOf": [{"required": [f"{k}{i}"]} for k in "ab"]} for i in range(40)]
        overlapping = [CLOSED | {"patternProperties": {f"{i}": {}}} for i in range(8)]
        errors = [
            ('{"items":' * 200 + "{}" + "}" * 200, "nested more than 128 deep"),
            ({"title": "a" * 2**22}, "larger than 4"),
            ({"$defs": chain} | ref("d0"), "more than 200 references"),
            ({"allOf": choices}, '"allOf" at # cannot be compiled: the grammar is too large'),
            ({"oneOf": overlapping}, '"oneOf" at # cannot be enforced'),
        ]
        self.check_errors(errors, sanitized=False)

"""The template language: parity with Jinja, taint tracking, error messages and limits."""

import json
import unittest

from tests.text import language
from tests.text.rendering import render


class Language(unittest.TestCase):
    def test_renders_or_fails_as_jinja_does(self):
        expected = json.loads(language.EXPECTED.read_text())
        answers = render(language.TEMPLATES, language.VARIABLES)
        for template, answer, text in zip(language.TEMPLATES, answers, expected, strict=True):
            with self.subTest(template):
                self.assertEqual(answer.get("text"), text, answer)
                self.assertTrue("text" in answer or answer["error"].startswith("chat template"))

    def test_bytes_from_the_request_stay_tainted(self):
        variables = {"t": "xéy", "d": {"k": ["v", 1]}, "n": 5, "f": "x{}%s"}
        # Maps each expression to the bytes of its result that must be tainted.
        tainted = {
            "'a' + t + 'b' ~ n ~ 1": "xéy5",
            "('ab' + t)[1:-1]": "xé",
            "('ab' + t)[::-2]": "yx",
            "('ß' + t) | upper": "XÉY",
            "('a ' + t + 'B') | title": "Xéy",
            "('a' + t).replace('é', '-')": "xy",
            "'a-b'.replace('-', t)": "xéy",
            "('a' + t + 'b').split('é') | join('+')": "xy",
            "t.join('abc')": "xéyxéy",
            "t.partition('é')[1] + (' ' + t) | trim": "éxéy",
            "('a' + t) | list | reverse | join": "yéx",
            "('a\n' + t) | tojson(ensure_ascii=true)": "x\\u00e9y",
            "{'a': t, t: n} | tojson(indent=1)": "xéyxéy5",
            "d | tojson": "{k[v1]}",
            "dict(a=1, **d) | join": "k",
            "['a', t]": "xéy",
            "d | dictsort | map('first') | join": "k",
            "'<%s %d>' % (t, n + 1)": "xéy6",
            "f.format('a') % 'b'": "x",
            "('a\n' + t) | indent | e": "xéy",
            "n | string | int | abs": "5",
            "strftime_now(t)": "xéy",
        }
        templates = {"{{ " + expression + " }}": text for expression, text in tainted.items()}
        templates[
            "{% macro m(a) %}<{{ a }}>{% endmacro %}{% set b %}{{ m(t) }}{% endset %}{{ b }}"
        ] = "xéy"
        for (template, text), answer in zip(
            templates.items(), render(templates, variables), strict=True
        ):
            self.assertEqual(answer.get("typed"), text, (template, answer))

    def check_errors(self, errors, **how):
        answers = render(errors, language.VARIABLES, **how)
        for (template, words), answer in zip(errors.items(), answers, strict=True):
            self.assertIn(words, answer.get("error", "no error"), template[:200])

    def test_errors_name_the_line_and_the_cause(self):
        self.check_errors(
            {
                "a\n{# \n #}{{ 1 +\n n\n + u }}": "line 5: `u` is undefined",
                "\n{{ raise_exception('no ' ~ n) }}": "chat template, line 2: no 7",
                "{% if 1 %}\n\n{% endfor %}": "line 3: expected `endif`, not `endfor`",
                "{{ s + n }}": "expected a string, not an integer",
                "{{ raise_exception('a' + 'é' * 999) }}": "line 1: aéé",
            }
        )

    def test_what_is_not_supported_is_refused_by_name(self):
        self.check_errors(
            {
                "\n{% include 'a' %}": "line 2: the tag `include` is not supported",
                "{% call m() %}{% endcall %}": "the tag `call`",
                "{% for i in xs recursive %}{% endfor %}": "`recursive`",
                "{% macro m() %}{{ varargs }}{% endmacro %}": "`varargs`",
                "{{ s | wordwrap }}": "the filter `wordwrap` is not supported",
                "{{ xs | map('center') | list }}": "the filter `center`",
                "{{ s is escaped }}": "the test `escaped`",
                "{{ s.zfill is defined }}": "the attribute `zfill`",
                "{{ cycler is defined }}": "`cycler`",
                "{{ '10' | int(base=2) }}": "`int` got an argument that is not supported",
                "{{ '{:>5}'.format(s) }}": "the format `{:>5}`",
                "{{ strftime_now('%f') }}": "the date format `%f`",
                "{{ (s | safe).split() }}": "the result of `safe`",
                "{{ xs | select }}": "not an iterator",
                "{{ 2 ** 63 }}": "beyond 64 bits",
                "{{ 0x10 }}": "only decimal",
            }
        )

    def test_nesting_is_bounded(self):
        def nest(step, use):
            return (
                "{% set ns = namespace(v=()) %}{% for i in range(5000) %}"
                f"{{% set ns.v = {step} %}}{{% endfor %}}{{{{ {use} }}}}"
            )

        deep = [
            "{{ " + "(" * 5000 + "}}",
            "{{ " + "-" * 5000 + "1 }}",
            "{{ " + "not " * 5000 + "}}",
            "{{ 1" + " + 1" * 5000 + " }}",
            "{{ n" + ".a" * 5000 + " }}",
            "{% if 1 %}" * 5000,
            "{% if 1 %}" + "{% elif 1 %}" * 5000,
            "{% macro m() %}{{ m(" + "1," * 63 + "m()) }}{% endmacro %}{{ m() }}",
            *(
                nest("[ns.v]", use)
                for use in ("ns.v", "ns.v | tojson", "ns.v == ns.v", "ns.v < ns.v")
            ),
            nest("{1: ns.v}", "ns.v == ns.v[1]"),
            nest("(ns.v,)", "{ns.v: 1} | length"),
        ]
        self.check_errors(dict.fromkeys(deep, "deeper than 1000 levels"))

    def test_work_is_bounded(self):
        forever = "{% set t = 'a' * 999 * 9999 %}{% for i in range(9999) %}"
        self.check_errors(
            {
                forever + "{{ 'b' in t }}{% endfor %}": "more than 268435456 steps",
                forever + "{{ t }}{% endfor %}": "longer than 64.0 MiB",
                forever + "{% set u = i ~ t %}{% endfor %}": "more than 512 MiB of memory",
                "a" * (2**20 + 1): "longer than 1.00 MiB",
            },
            sanitized=False,
        )

    def test_repeated_concatenation_takes_linear_memory(self):
        template = (
            "{% set ns = namespace(t='', l=[]) %}{% for i in range(100000) %}"
            "{% set ns.t = ns.t + csv + '.' %}{% set ns.l = ns.l + [i] %}{% endfor %}"
            "{{ ns.t | length }} {{ ns.l | unique | list | length }}"
        )
        [answer] = render([template], language.VARIABLES, sanitized=False)
        self.assertEqual(answer.get("text"), "700000 100000", answer)

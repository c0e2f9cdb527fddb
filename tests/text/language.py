"""Small templates that, between them, use the whole language. Jinja fails on some of them."""

from pathlib import Path

EXPECTED = Path(__file__).with_name("language.json")

VARIABLES = {
    "s": " Grüße,\u2003ΟΔΟΣ ﬁn 🙂\n",
    "csv": "a,b,,c",
    "n": 7,
    "x": 2.5,
    "nothing": None,
    "xs": [3, 1, 2],
    "d": {"b": 1, "A": [True, None, 1.0], "items": "i", "pop": "p", "é": {}},
    "ms": [
        {"role": "user", "text": "b", "at": {"n": 2}},
        {"role": "tool", "text": "A", "at": {"n": 1}},
        {"role": "user", "text": "a"},
    ],
}

# Each line holds expressions between semicolons.
EXPRESSIONS = r"""
1 + 2 * 3 ** 2; 2 ** 3 ** 2; 2 * 3 ~ 4; -n // 2; -n % 3; n / 2; n // -x; n % -x; 2 ** -1; +true
1_000; 1e3; 1.5E-7; 1e16; 1e15; 0.1 + 0.2; -0.0; 5e-324; 1e308 * x; 123456789.125; 0.0001
1 < n <= 7; 1 < n < 3; 'a' < 'é'; [1, 2] < [1, 3]; 1 == 1.0 == true; [1] == (1,)
{'a': 1} == {'a': 1.0}; 0 or '' or 'z'; n and xs; not n in xs; n not in xs; 'ü' in s; 'b' in d
1 in u; 1 if u else 2; 1 if u; 'a' "b" 'c'; '\x41\u00e9\101\n\q\''; 'ab' * 2; 2 * [1]; xs + [4]
xs; (1,); (); 1, 2; {1: 2, 1.0: 3, (1, 2): 4}; d; [s, u, "it's", '"\'', '\x00\x7f\xad']; nothing
u; u ~ 'a'; u == u; u | length; u | list; nothing.a; xs[-1]; xs[3]; xs.0; ms.0.at.n; xs[1:]
xs[::-1]; xs[-9:9:2]; xs[2:0:-1]; xs[2:1]; s[3]; s[-2]; s[-99]; s[2:-3]; s[::-2]
d.items is callable; d['items']; d.pop; d['pop']; d['keys'] is defined; d[xs]
xs.append is defined; n.a; range(3) | list; range(5, 0, -2) | list; range(9)[1::3] | list
range(0) | length; 2 in range(3); dict(a=1); dict(d, b=2).b; dict([[1, 2]]); namespace(a=1).a
strftime_now('%d %b %Y, %-m %H%%'); s | length; s | trim; s | trim(' Gr\n'); s | upper; s | lower
s | trim | capitalize; "o'k a-b(c" | title; 'İ' | lower; s.title(); 'ßa ǆ'.title(); s.lstrip()
s.rstrip('\n🙂'); s.split(); s.split(none, 1); s.rsplit(none, 1); ''.split(); csv.split(',')
csv.split(',', 1); csv.rsplit(',', maxsplit=1); csv.partition(','); csv.rpartition(',')
csv.rpartition('x'); 'a\r\nb\x0bc\n'.splitlines(); 'a\r\nb'.splitlines(true)
csv.replace(',', '--', 2); 'é🙂'.replace('', '.'); s.find('ß'); s.rfind(' '); s.find(' ', 1, -2)
s.find('', 99); csv.index('c'); csv.count(','); csv.count(''); s.startswith(('x', ' G'))
s.endswith('\n'); csv.removeprefix('a,'); csv.removesuffix('x'); '-'.join(d); 'ab1'.islower()
'Ab'.isupper(); ' \x1f'.isspace(); '12'.isdigit(); ''.isdigit(); xs.index(1); xs.count(3)
xs.copy(); d.get('b'); d.get('z'); d.get('z', 1); d.keys() | list; d.values() | length
d.items() | first; d.copy() == d; '%s=%r %03d %.2f%%' % (n, 'a', n, x); '%(b)s' % d; '%s' % xs
'%s-%s' | format(1, 2); '%(a)s' | format(a=1); '{} {{{}}}'.format(n, xs)
'{1}{0!r}{k:.1f}'.format('a', 'b', k=x); '{:02d}'.format(n); d | tojson; d | tojson(indent=2)
d | tojson(separators=(',', ':'), sort_keys=true); s | tojson(true); [[]] | tojson(indent='\t')
{1: 'a\x01"\\', none: (1e22, 1e308 * x)} | tojson; xs | tojson(indent=0); u | default('a')
nothing | default('a'); '' | d('a', true); u | default; xs | string; 'a\n\nb\n' | indent(2)
'a\n\nb' | indent('>', true, true); ' 1_2 ' | int; '2.9' | int; 'a' | int(5); nothing | int
x | int; '1e2' | float; n | float; 'a' | float; -x | abs; -n | abs; x | round; 2.675 | round(2)
n | round; x | round(0, 'ceil'); x | round(method='floor'); n | replace(7, 8); '<&"\'>' | e
'<' | safe | e; '<' + ('>' | safe); '<' ~ ('>' | safe); d | tojson | safe; xs | first; xs | last
[] | first; s | trim | last; d | last; xs | reverse | list; csv | reverse; csv | list
d | items | list; xs | join(', '); ms | join('/', attribute='text'); xs | sum
[[1], [2]] | sum(start=[]); xs | min; ms | max(attribute='text'); xs | sort(reverse=true)
ms | sort(attribute='role,text') | map(attribute='text') | join; ['a', 'B', 'A'] | sort
['a', 'B', 'A'] | unique | list; d | dictsort; d | dictsort(true)
{'a': 2, 'b': 1} | dictsort(by='value'); xs | map('string') | join
csv | map('replace', ',', '_') | join; ms | map(attribute='at.n', default=0) | list
ms | selectattr('role', 'equalto', 'user') | list | length; ms | rejectattr('at') | list
xs | select('odd') | list; xs | reject('>', 1) | list; [0, 1] | select | list
nothing | select | list; 1 if [] | select else 0; u is defined; u is undefined; nothing is none
n is number; true is number; true is integer; x is float; true is boolean; s is string
d is mapping; d is sequence; u is iterable; n is iterable; 1 is true; false is false
false is sameas false; n is odd; n is not even; n is divisibleby 7; n is in xs; n is ge(7)
csv is lower; csv is upper; 1 if 1 else 1 | missing; u.a; u[0]; u + 1; u(); 'a' + 1; 1 + 2 ~ 3
xs + (1,); n / 0; n < 'a'; 1 in s; xs in d; n[1:]; xs[::0]; -s; u | int; u | tojson; n | length
xs | select | length; d.items() | tojson; csv.split(''); csv.index('z'); xs.append(1)
d.update({}); '-'.join(xs); raise_exception('no'); range(100001); namespace(_a=1); 1 | missing
1 is missing; s | trim(1, 2); '%s %s' % 1; '{'.format(); 1 +; (1; [1 2]; f(a=1, 2); 'a; a.
1 is a is b; ?; 01; '\x4'
dict(d, c=1, **{'b': 2}); range(*xs[1:]) | list; '{}{}{k}'.format(0, k=1, *xs); dict(b=1, **d)
xs | sort('a'); ().copy(); 'ŉ ᾲ ʰa'.title(); 'ʰ' is lower
"""

BLOCKS = [
    "a\n  {% if 1 %}\n  b\n  {% endif %}\nc\n",
    "a {% if 1 %} b {% endif %} c\n\n",
    "a \n {%- if 1 -%} \n b \n {{- 1 -}} \n {#- c -#} \n {% endif %}",
    "  {%+ if 1 +%}\nb{% endif %}\n  {{ 1 }}\n  {# c #}\nd {{+ 2 }}",
    "a\r\nb\rc{{ '\r\n' }}{{ 'a\\\nb' }}\r\n",
    "\u2003{% if 1 %}\n\t{% endif %}{ } %} }} {{ {'a': {'b': '}}'}} }}",
    "a\n {% raw %}\n{{ b }} {% if %}\n {% endraw %}\nc {%- raw -%} d {%- endraw -%} e",
    "{% if 0 %}a{% elif 0 %}b{% elif 1: %}c{% else %}d{% endif %}",
    "{% for i in xs %}{{ [loop.index, loop.index0, loop.revindex, loop.revindex0] }}{% endfor %}",
    "{% for i in xs %}{{ loop.first, loop.last, loop.length, loop.cycle('a', 'b') }}{% endfor %}",
    "{% for i in xs if i > 1 %}{{ loop.previtem, i, loop.nextitem, loop.length }}{% endfor %}",
    "{% for k, v in d.items() %}{{ k }}={{ v }} {% endfor %}{{ k }}",
    "{% for a, (b, c) in [[1, 'xy']] %}{{ a }}{{ c }}{% endfor %}"
    "{% for c in 'é🙂' %}[{{ c }}]{% endfor %}",
    "{% for i in u %}a{% else %}b{% endfor %}{% for i in xs %}{% break %}{% else %}c{% endfor %}",
    "{% for i in range(9) %}{% if i is odd %}{% continue %}{% elif i > 4 %}"
    "{% break %}{% endif %}{{ i }}{% endfor %}",
    "{% for i in xs %}{% set o = loop %}"
    "{% for j in 'ab' %}{{ o.index }}{{ loop.index }}{% endfor %}{% endfor %}",
    "{% set ns = namespace(on=1) %}{% for i in xs if ns.on %}{{ i }}"
    "{% set ns.on = 0 %}{% endfor %}",
    "{% set g = xs | select %}{{ g | first }}{{ g | list }}{{ g | list }}",
    "{% set g = xs | select %}{% for i in g %}{% break %}{% endfor %}{{ 1 in g }}{{ g | list }}",
    "{% for i in xs %}{{ n }}{% set n = i %}{{ n }}{% endfor %}{{ n }}",
    "{% for i in xs %}{% if loop.first %}{% set v = 1 %}{% endif %}[{{ v }}]{% endfor %}",
    "{% for i in xs %}[{{ n }}]{% endfor %}{% set n = 1 %}",
    "{% for i in xs %}[{{ n }}]{% endfor %}{% if 1 %}{% set n = 1 %}{% endif %}{{ n }}",
    "{% set a, b = 1, 2 %}{% set a, b = b, a %}{{ a }}{{ b }}",
    "{% set ns = namespace(t='') %}{% for i in xs %}{% set ns.t = ns.t ~ i %}"
    "{% endfor %}{{ ns.t }}",
    "{% set a = csv + 'x' %}{% set b = a + 'y' %}{% set c = a + 'z' %}{{ a, b, c }}",
    "{% set a = xs + [n] %}{% set b = a + [8] %}{% set c = a + [9] %}{{ a, b, c }}",
    "{% set a | upper | trim %} a{{ n }}{% set n = 0 %} {% endset %}{{ a }}{{ n }}",
    "{% filter replace('a', n) | upper %}abc{% endfilter %}",
    "{% for i in xs %}{% set a %}b{% break %}{% endset %}{{ a }}{% endfor %}.",
    "{% generation %}a{% set n = 1 %}{{ n }}{% endgeneration %}{{ n }}",
    "{% macro m(a, b=a ~ n, c=0) %}{{ a, b, c }}{% endmacro %}{{ m(1) }}{{ m(1, c=2) }}{{ m() }}",
    "{% macro m(k) %}{{ k }}{{ m(k - 1) if k }}{{ k }}{% endmacro %}{{ m(2) | length }}{{ m(3) }}",
    "{% macro m() %}{{ i }}{{ v }}{% endmacro %}{% set v = 1 %}"
    "{% for i in xs %}{{ m() }}{% endfor %}",
    "{% macro m(a) %}{% macro k() %}{{ a }}{{ n }}{% endmacro %}{{ k() }}{% endmacro %}{{ m(1) }}",
    "{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}",
    "{% macro m(a) %}{% endmacro %}{{ m(1, a=2) }}",
    "{% set a, b = xs %}",
    "{% set d.a = 1 %}",
    "{% set 1 = 1 %}",
    "{% for i in nothing %}{% endfor %}",
    "{% break %}",
    "{% if 1 %}",
    "{% if 1 %}{% endfor %}",
    "{% endif %}",
    "{% do 1 %}",
    "{# a",
    "{% raw %}a",
]

LINES = EXPRESSIONS.strip().split("\n")
TEMPLATES = ["{{ " + part + " }}" for line in LINES for part in line.split("; ")] + BLOCKS

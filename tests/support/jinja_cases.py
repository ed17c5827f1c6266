"""Small templates that exercise the Jinja language. jinja2 says what each must give."""

VARIABLES = {
    "word": "Grüße, 世界 🙂",
    "numbers": [3, 1, 2],
    "floats": [1.0, 0.1, -0.0, 1e16, 1e15, 1.5e-7, 0.0001, 123456.789, 1e300, 2 / 3, 5e-324],
    "huge": 2**70,
    "exact": 2**53 + 1,
    "nothing": None,
    "awkward": "a'b\"c\\d\n\t\x01\x7f\u00a0\u200b\u2028é🙂<&>",
    "schema": {"type": "array", "items": {"b": [1, {}], "a": []}, "pop": 1, "é": None},
    "wide": {f"key{index}": index for index in range(40)},
    "people": [
        {"name": "bo", "age": 30, "pet": {"kind": "cat"}},
        {"name": "Al", "age": 25, "pet": {"kind": "dog"}, "admin": True},
        {"name": "cy", "age": 30, "pet": {"kind": "cat"}, "admin": False},
    ],
    "tree": [{"id": 1, "below": [{"id": 2, "below": [{"id": 3}]}]}, {"id": 4}],
}

# One a line. Each is printed as {{ expression }}.
EXPRESSIONS = r"""
1 + 2 * 3 - 4, 7 / 2, 4 / 2, 2 ** 10, 2 ** -1, 2 ** 3 ** 2, -2 ** 2, +3, - -1, true + true
7 // 2, -7 // 2, 7 // -2, 7 % 3, -7 % 3, 7 % -3, 7.5 // 2, -7.5 % 2, 6.0 % 3, 5 // -1
1_000, 0x1f, 0o17, 0b11, 1e3, 1.5E-3, 1_0.2_5
floats, floats|tojson, huge, huge|tojson, exact, exact + 1, huge is integer, huge == huge
'a' 'b' "c", '\x41\u00e9\U0001f642\101\q\\\'', "\a\b\f\v\r\0"
none, None, true, False, (), (1,), [], {}, [1,], {'a': (1, 2),}, [missing]
[awkward, "it's", 'say "x"'], schema, namespace(a=1)
1 < 2 < 3, 3 > 2 > 2, 1 == 1.0, true == 1, 'a' < 'b', [1, 2] < [1, 3], (1,) == [1], 'é' > 'z'
{'a': 1, 'b': 2} == {'b': 2, 'a': 1}, none == none, missing == missing, missing != none
0 or 'x', 1 and [], '' or none, not 0, not 1 == 2, missing or 3, not not 2
'ü' in word, 2 in numbers, 4 not in numbers, 'type' in schema, 1 in missing, '' in ''
1 ~ 2.0 ~ none ~ missing ~ [1], 'a' ~ 1 * 2, 'ab' * 2, 2 * [1], 'a' * -1, [1] + [2], (1,) + (2,)
'y' if 1 else 'n', ('y' if 0), 1 if 0 else 2 if 0 else 3
word[0], word[-1], word[3], word[99], word[-99], word[2:5], word[::-1], word[-4:], word[1::3]
word[:-99], word[99:], word[5:2], word[8:2:-2], word|length, word|first, word|last, ''|first
numbers[-1], numbers[3], numbers[1:], numbers[::-1], numbers[-9:9], numbers[:0], numbers[::9]
numbers.0, people.1.name, [[1, 2]].0.1, (1, 2, 3)[1:], numbers[none:2], numbers[true]
schema['items'], schema.items is callable, schema.pop is defined, schema['pop'], schema.nope
wide.key39, wide['key0'], 'key40' in wide, wide|length, wide == dict(wide), {1: 'a', 1.0: 'b'}
nothing.x, nothing[0], 'a'.x is defined, missing|length, missing|list, missing|string
schema.keys()|list, schema.values()|list, schema.items()|list, schema.get('x'), schema.get('x', 1)
numbers.index(2), numbers.count(1), numbers.copy(), missing|items|list, schema|items|first
missing|default('d'), none|default('d'), ''|d('d', true), 0|default(boolean=true), missing|d
' \u3000a b\n\x1c'|trim, 'éaé'|trim('é'), none|trim, ' a '.lstrip(), 'xyaxy'.rstrip('yx')
word|upper, word|lower, word|capitalize, "it's a-b (cd)"|title, "it's a-b 1x".title()
word|replace('ü', 'ue'), 'aaa'|replace('a', 'b', 2), 'aé'.replace('', '-'), 'ab'.replace('a', '')
''.replace('', 'x'), 'abc'.replace('', '-', 2), 'aXb'.replace('X', '', 0), 12|replace(1, 3)
' a  b\tc '.split(), ' a b c '.split(none, 1), ' a b c '.rsplit(none, 1), ''.split(), ''.split(',')
'a,b,,c'.split(','), 'a,b,c'.split(',', 1), 'a,b,c'.rsplit(',', maxsplit=1), 'aaa'.rsplit('aa')
'a\nb\r\nc\u2028\n'.splitlines(), 'a\r\nb'.splitlines(true), 'a=b=c'.partition('=')
'a=b=c'.rpartition('='), 'a'.partition('='), 'a'.rpartition('='), '-'.join(['a', 'b'])
word.startswith('Gr'), word.endswith(('x', '🙂')), word.startswith('ß', 3), 'a'.endswith('ba')
word.find('世'), word.find('x'), word.rfind('e'), word.index('e', 2), 'aaaa'.count('aa')
'ab'.removeprefix('a'), 'ab'.removesuffix('b'), 'ab'.removesuffix('a'), 'é'.count('')
'12'.isdigit(), ''.isdigit(), 'é'.isalpha(), 'a1'.isalnum(), ' \n'.isspace(), 'A1'.isupper()
'é'.ljust(3, '.'), 'é'.rjust(3), 'ab'.center(5, '*'), 'a'.center(4), 'ab' is lower
'%s %r %d %5.2f|%-4s|%04d %x %% %+d' % ('é', 'a', 3.9, 2.345, 'é', -5, 255, 1), '%s' % [1]
'%(a)s' % {'a': 1}, '%s-%s'|format(1, none), '%(a).2s'|format(a=word), '%e %g' % (1.5, 1e-9)
'{} {}'.format(1, 'é'), '{1}{0}{{}}'.format('a', 'b'), '{a!r:>6}|{b:.2f}'.format(a='é', b=1)
'{:03d} {:*^5} {:5} {}'.format(7, 'a', 1.5, none)
'a\nb\n\nc'|indent, 'a\nb\n'|indent(2, true), 'a\n\nb'|indent('> ', blank=true), ''|indent(1, 1)
'foo bar baz qux quux'|truncate(9), 'foo bar baz qux'|truncate(9, true, '…', 0), word|wordcount
'3'|int, ' 4.7 '|int, 'x'|int, 'x'|int(7), 'ff'|int(base=16), 3.9|int, none|int, true|int
'1.5'|float, 'x'|float, 2|float, -3|abs, -1.5|abs, 2.5|round, 2.675|round(2), 7|round
2.1|round(0, 'ceil'), 2.99|round(1, 'floor'), 1250|round(-2), 1351.0|round(-2)
awkward|e, '<'|safe + '<', '<' + '<'|safe, '<'|safe ~ '<', ('<'|e)|e, 'a'|safe is escaped
schema|tojson, awkward|tojson, awkward|tojson(ensure_ascii=true), {1: 2, none: true}|tojson
schema|tojson(indent=2), schema|tojson(indent=0), schema|tojson(indent='\t', sort_keys=true)
schema|tojson(separators=(',', ':')), (1, 2)|tojson, 'é'|tojson(true), 1e999|tojson
numbers|sort, numbers|sort(reverse=true), ['b', 'A', 'a', 'B']|sort, 'bAa'|sort(false, true)
people|sort(attribute='age', reverse=true)|map(attribute='name')|list, numbers|reverse|list
numbers|min, numbers|max, people|max(attribute='age'), []|min, numbers|sum, [[1]]|sum(start=[2])
numbers|first, numbers|last, []|first, schema|first, numbers|join, people|join(', ', 'pet.kind')
['a', 'A', 'b', 1, 1.0]|unique|list, people|unique(attribute='age')|list|length, word|reverse
{'b': 1, 'A': 2}|dictsort, {'b': 1, 'a': 2}|dictsort(by='value', reverse=true), word|list
numbers|batch(2)|list, numbers|batch(2, 0)|list, [[1, 2]]|map(attribute='1')|list
numbers|select('odd')|list, numbers|reject('>', 1)|list, [0, 1, '']|select|list, none|select|list
people|selectattr('admin')|list, people|rejectattr('admin', 'defined')|list
people|selectattr('pet.kind', 'in', ['cat'])|map(attribute='name')|map('upper')|join('+')
people|map(attribute='admin', default='?')|list, ['a']|map('replace', 'a', 'b')|list
'yes' if []|select else 'no', []|map('nope')|list
4 is even, 3 is odd, 9 is divisibleby 3, 9 is not divisibleby(2), 1 is in numbers, 1 is eq 1
none is sameas none, 1 is sameas true, schema is sameas schema, 'trim' is filter, 'x' is test
range(3)|list, range(1, 8, 3)|list, range(3, 0, -1)|list, range(0)|list, range(5)[-1]
dict(a=1), dict([('a', 1)], b=2), dict(**{'a': 1}), range(*[1, 3])|list, strftime_now('%%|é')
strftime_now('%d %b %Y')|length, strftime_now is defined, tools, documents, add_generation_prompt
"""

KINDS = "[missing, none, true, 0, 1.5, 'a', [], (), {}, namespace(), range, []|select]"
KIND_TESTS = (
    "defined undefined none boolean true false integer float number string mapping iterable "
    "sequence callable"
)

STATEMENTS = [
    # White space
    "a\n  {% if 1 %}\n  b\n  {% endif %}\nc\n",
    "  {% if 1 %} a {% endif %}  {% if 1 %}\n\nb{% endif %}\n\n",
    "a \n {%- if 1 -%} \n b \u3000{{- 1 -}}\n\n c {#- d -#} e{% endif %}",
    "  {%+ if 1 +%}\na{% endif %}\n  {{ 1 }}\n\t{# note #}\nb {#+ note +#}\nc",
    "a\r\n{% if 1 %}\r\n{{ 'b\r\nc' }}\r{% endif %}\r\n",
    "{% raw %}\n{{ a }} {% b %}\n  {% endraw %}\nc {%- raw -%}\n d {%- endraw -%} e",
    "{ a } }} %} #} {{ '}}' }}{{ {'a': {'b': 1}} }}{{ '{%' }}{{ 'a\\\nb' }}",
    "{% set größe = 1 %}{{\ngröße\n}}{% if 1: %}a{% endif %}",
    # Scopes
    "{% set a = 1 %}{% for i in [1, 2] %}{{ a }}{% set a = 5 %}{{ a }}{% endfor %}{{ a }}{{ i }}",
    "{% for i in [1, 2] %}{% if i == 1 %}{% set a = 1 %}{% endif %}[{{ a }}]{% endfor %}",
    "{% if 1 %}{% set a = 1 %}{% endif %}{{ a }}{% set word = word[0] %}{{ word }}",
    "{% set n = namespace({'a': 1}, b=2) %}{% for i in numbers %}{% set n.a = n.a + i %}"
    "{% endfor %}{% set n.c, d = 1, 2 %}{{ n.a, n['b'], n.c, n.e, d }}",
    "{% set a, (b, c) = 1, 'xy' %}{% set a, b = b, a %}{{ a, b, c }}",
    "{% set a = 1 %}{% with a = 2, b = a %}{{ a, b }}{% endwith %}{{ a, b }}",
    "{% set a %} x{% set b = 1 %}{{ b }} {% endset %}{% set c | trim | upper %}{{ a }}{% endset %}"
    "{{ a, b, c }}",
    "{% filter replace('a', 'b') | upper %}a{{ 'a' }}{% endfilter %}",
    "{% generation %}\n{% set a = 1 %}{{ word }}{% endgeneration %}{{ a }}",
    "{% set a = word + 'a' %}{% set b = a + 'b' %}{% set c = a + 'c' %}{{ a, b, c, b + b, b }}",
    "{% set a = numbers + [1] %}{% set b = a + [2] %}{% set c = a + [3] %}{{ a, b, c }}",
    "{% set g = numbers|select %}{{ g|first, g|list, g|list }}",
    # Branches and loops
    "{% for i in range(4) %}{% if i == 0 %}a{% elif i == 1 %}b{% elif i == 2 %}c{% else %}d"
    "{% endif %}{% endfor %}",
    "{% for i in 'aé🙂' %}{{ i, loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first,"
    "loop.last, loop.length, loop.previtem, loop.nextitem, loop.cycle(1, 2) }}{% endfor %}",
    "{% for i in range(9) if i is odd %}{{ i, loop.index, loop.last, loop.length }}{% endfor %}",
    "{% set n = namespace(on=true) %}{% for i in numbers if n.on %}{{ i }}{% set n.on = false %}"
    "{% endfor %}",
    "{% for i in [] %}a{% else %}b{% endfor %}{% for i in missing %}{% else %}c{% endfor %}",
    "{% for i in [1] %}{% break %}{% else %}a{% endfor %}{% for i in [1] %}{% else %}b{% endfor %}",
    "{% for k, v in schema.items() %}{{ k, v }}{% endfor %}",
    "{% for k in schema %}{{ k }}{% endfor %}",
    "{% for i in 1, 2 %}{% for j in range(5) %}{% if j == 1 %}{% continue %}{% elif j == 3 %}"
    "{% break %}{% endif %}{{ j }}{% endfor %}{{ loop.index }};{% endfor %}",
    "{% for p in people %}{{ loop.changed(p.age > 0) }}{% endfor %}",
    "{% for n in tree recursive %}{{ n.id, loop.depth }}<{{ loop(n.below) }}>{% endfor %}",
    # Macros
    "{% macro m(a, b=a + 1, c=none) %}{{ a, b, c }}{% endmacro %}{{ m(1) + m(1, c=3) + m(b=0) }}",
    "{% macro m(n) %}{{ n }}{{ m(n - 1) if n }}{% endmacro %}{{ m(40)|length }}",
    "{% macro m() %}{{ a, i }}{% set a = 3 %}{% endmacro %}{% set a = 1 %}"
    "{% for i in [1] %}{{ m() }}{% endfor %}{{ a }}",
    "{% macro m(a) %}{{ varargs, kwargs }}{% endmacro %}{{ m(1, 2, b=3) }}",
    "{% macro m(a=1) %}[{{ a }}]{% endmacro %}{{ m(missing) }}",
    "{% macro m(a) %}<{{ caller(a) }}>{% endmacro %}{% call(b) m(1) %}{{ b, word }}{% endcall %}",
    # An unknown name that is guarded and never reached
    "{% if false %}{{ 1|nope }}{{ 1 is nope }}{% endif %}{{ 1|nope if false }}",
]

WORKING = [
    *(f"{{{{ {expression} }}}}" for expression in EXPRESSIONS.strip().split("\n")),
    *(f"{{% for v in {KINDS} %}}{{{{ v is {t} }}}}{{% endfor %}}" for t in KIND_TESTS.split()),
    *STATEMENTS,
]

# A template that does not compile, and part of the message.
MALFORMED = [
    ("{{ 1 + }}", "expected an expression, got '}}'"),
    ("{{ (1 }}", "expected ')'"),
    ("{{ 1 ? 2 }}", "unexpected character '?'"),
    ("{{ 'a }}", "a string is not closed"),
    ("{{ '\\x4' }}", "invalid escape"),
    ("{{ 1 }}{# a", "a comment is not closed"),
    ("{% raw %}a", "a raw block is not closed"),
    ("{% if 1 %}a", "expected 'endif', but the template ends"),
    ("{% for a in b %}{% endif %}", "expected 'endfor', got 'endif'"),
    ("{% endfor %}", "'endfor' has no block to end"),
    ("{% do a %}", "unsupported tag 'do'"),
    ("{% set 1 = 2 %}", "expected a name"),
    ("{% break %}", "'break' outside a loop"),
    ("{% for a in b %}{% macro m() %}{% continue %}{% endmacro %}{% endfor %}", "outside a loop"),
    ("{{ a|nope }}", "no filter named 'nope'"),
    ("{{ a is nope }}", "no test named 'nope'"),
    ("{% if a %}{% for b in c %}{{ b|nope }}{% endfor %}{% endif %}", "no filter named 'nope'"),
]

# A template that compiles but does not render, and part of the message.
FAILING = [
    ("{{ raise_exception('No ' ~ word) }}", "No Grüße, 世界 🙂"),
    ("{{ missing.a }}", "'missing' is undefined"),
    ("{{ schema.nope[0] }}", "'nope' is undefined"),
    ("{{ 'a' + missing }}", "'missing' is undefined"),
    ("{{ missing() }}", "'missing' is undefined"),
    ("{{ missing|tojson }}", "'missing' is undefined"),
    ("{{ missing < 1 }}", "'missing' is undefined"),
    ("{{ 'a' + nothing }}", "cannot apply + to a string and None"),
    ("{{ 'a' + numbers }}", "cannot apply + to a string and a list"),
    ("{{ 'a' < 1 }}", "cannot compare a string with an integer"),
    ("{{ 1 in word }}", "expected a string, got an integer"),
    ("{{ 'a' in nothing }}", "got None"),
    ("{{ nothing[1:] }}", "got None"),
    ("{{ nothing|length }}", "got None"),
    ("{{ numbers|select|length }}", "got a generator"),
    ("{{ numbers[::0] }}", "cannot be zero"),
    ("{{ 1 // 0 }}", "division by zero"),
    ("{{ {[]: 1} }}", "a list cannot be a key"),
    ("{{ numbers.append(1) }}", "'append' is unsafe"),
    ("{{ schema.update(a=1) }}", "'update' is unsafe"),
    ("{{ word.split('') }}", "the separator is empty"),
    ("{{ word|replace('a') }}", "replace needs the argument 'new'"),
    ("{{ word|tojson(nope=1) }}", "unexpected argument for tojson"),
    ("{{ '%s %s' % 1 }}", "more fields than values"),
    ("{{ range(100001) }}", "limit of 100000 items"),
    ("{% for a in nothing %}{% endfor %}", "got None"),
    ("{% for a, b in [[1]] %}{% endfor %}", "expected 2 values to unpack, got 1"),
    ("{% set schema.a = 1 %}", "expected a namespace"),
    ("{% macro m() %}{% endmacro %}{{ m(1) }}", "too many arguments for the macro 'm'"),
    ("{% macro m() %}{% endmacro %}{{ m(a=1) }}", "unexpected argument 'a'"),
    ("{% if word %}{{ word|nope }}{% endif %}", "no filter named 'nope'"),
    ("{{ numbers|select('nope')|list }}", "no test named 'nope'"),
]

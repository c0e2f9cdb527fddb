"""Schemas with values that they allow and refuse, and schemas that are errors."""

STRING, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
NULL, OBJECT, ARRAY = {"type": "null"}, {"type": "object"}, {"type": "array"}
CLOSED = OBJECT | {"additionalProperties": False}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def record(**properties):
    """A closed object whose properties are all required."""
    return CLOSED | {"properties": properties, "required": list(properties)}


def operation(name):
    return record(op={"const": name}, left={"$ref": "#"}, right={"$ref": "#"})


# Each name has a schema, the values that it allows, and values that it refuses.
CASES = {
    "anything": ({}, [None, 1.5, 1e-7, 'é"\n', [[], {"a": {}}]], []),
    "types": ({"type": ["integer", "null"]}, [None, -3], [1.5, "1", True, []]),
    "nullable": (STRING | {"nullable": True}, [None, "a"], [1]),
    "annotations": (STRING | {"title": "t", "x-a": {"type": 1}, "format": "path"}, ["a"], [1]),
    "enum": (
        {"enum": ['a"', "é", 1, 2.5, None, True, [1, "a"], {"k": [None]}]},
        ['a"', "é", 1, 1.0, 2.5, None, True, [1, "a"], {"k": [None]}],
        ["a", 2, False, [1], [1, "a", 1], {"k": [None], "l": 1}, {}],
    ),
    "enum with siblings": (STRING | {"enum": ["a", "bb", 1], "minLength": 2}, ["bb"], ["a", 1]),
    "null constant": ({"const": None}, [None], [0]),
    "long constants": ({"enum": [1, 1e25]}, [1, 10**25], [10**24]),
    "lengths": (STRING | {"minLength": 2, "maxLength": 3}, ["\n😀", "語語語"], ["😀", "abcd"]),
    "pattern": (STRING | {"pattern": "b+c", "maxLength": 4}, ["abcd"], ["ac", "abbcd"]),
    "pattern with escapes": (STRING | {"pattern": '^[^a]"$'}, ['\n"', '\\"'], ['a"', "\n"]),
    "date": (
        STRING | {"format": "date"},
        ["2024-02-29", "2000-02-29", "1999-12-31"],
        ["2023-02-29", "1900-02-29", "2023-04-31", "0000-01-01"],
    ),
    "date-time": (
        STRING | {"format": "date-time"},
        ["2024-01-02T03:04:05Z", "2024-01-02T23:59:59.25+01:00"],
        ["2024-01-02T03:04:05", "2024-01-02T24:00:00Z"],
    ),
    "uri": (
        STRING | {"format": "uri"},
        ["https://u@[::1]:80/a%20b?c=d#e", "urn:a:b"],
        ["/a", "http://a b", "http://a/%2"],
    ),
    "email": (STRING | {"format": "email"}, ["a.b+c@d-e.org"], ["a..b@c.org", "a@-b.org", "a"]),
    "local time": (STRING | {"format": "time", "pattern": "^..:..$"}, ["10:00"], ["10:00:00Z"]),
    "ipv6": (STRING | {"format": "ipv6"}, ["::", "1::2:1.2.3.4"], ["1::2::3", "1:2:3:4:5:6:7"]),
    "draft 4 bounds": (INTEGER | {"minimum": 1, "exclusiveMinimum": True}, [2], [1]),
    "rounded bound": (INTEGER | {"maximum": 2**64 - 1}, [2**63], [2**64]),
    "distant bound": (NUMBER | {"minimum": 1e30}, [10**30], [10**30 - 1]),
    "items": (
        ARRAY | {"items": INTEGER, "minItems": 1, "maxItems": 2},
        [[1], [1, 2]],
        [[], [1, 2, 3], ["a"]],
    ),
    "tuple": (
        ARRAY | {"prefixItems": [STRING, INTEGER], "items": NULL, "minItems": 1},
        [["a"], ["a", 1], ["a", 1, None]],
        [[], [1], ["a", 1, 1]],
    ),
    "older tuple": ({"items": [STRING], "additionalItems": False}, [[], ["a"]], [["a", "b"]]),
    "contains": (ARRAY | {"contains": NULL}, [[None], [1, None, 2]], [[], [1]]),
    "bounded contains": ({"contains": NULL, "maxItems": 2}, [[1, None]], [[1, 1], [1, 1, None]]),
    "unique": (
        ARRAY | {"items": {"enum": ["a", "b", 1, 1.0]}, "uniqueItems": True},
        [[], ["b", 1, "a"]],
        [["a", "b", "a"], [1, 1]],
    ),
    "optional properties": (
        CLOSED | {"properties": {"a": INTEGER, "b": STRING, "c": NULL}, "required": ["b"]},
        [{"b": ""}, {"a": 1, "b": ""}, {"a": 1, "b": "", "c": None}],
        [{}, {"a": 1}, {"b": 1}, {"b": "", "d": 1}],
    ),
    "additional properties": (
        OBJECT | {"properties": {"a": INTEGER}, "additionalProperties": STRING, "required": ["r"]},
        [{"r": ""}, {"a": 1, "r": "", "ab": "", "": ""}],
        [{"r": "", "a": ""}, {"r": 1}, {"r": "", "b": 1}],
    ),
    "impossible property": ({"properties": {"a": False, "b": {"not": {}}}}, [{}], [{"a": 1}]),
    "overlapping patterns": (
        CLOSED
        | {"properties": {"ab": {"maximum": 5}}}
        | {"patternProperties": {"^a": INTEGER, "b$": {"minimum": 3}}},
        [{"ab": 4, "a": 0, "b": "", "aab": 9}],
        [{"ab": 2}, {"ab": 6}, {"aab": 2}, {"a": ""}, {"c": 1}],
    ),
    "property names": (
        {"properties": {"long": {}}, "propertyNames": {"maxLength": 2}},
        [{"ab": 1}],
        [{"long": 1}, {"abc": 1}],
    ),
    "property counts": (
        {"properties": {"a": {}, "b": {}}, "minProperties": 2, "maxProperties": 3},
        [{"a": 1, "b": 1}, {"b": 1, "x": 1}, {"a": 1, "x": 1, "y": 1}],
        [{"a": 1}, {"x": 1}, {"a": 1, "b": 1, "x": 1, "y": 1}],
    ),
    "recursion": (
        {"$defs": {"node": record(next={"anyOf": [ref("node"), NULL]})}} | ref("node"),
        [{"next": {"next": {"next": None}}}],
        [{"next": {}}, None],
    ),
    "recursion with siblings": (
        OBJECT | {"properties": {"a": {"$ref": "#", "required": ["b"]}, "b": INTEGER}},
        [{"a": {"a": {"b": 1}, "b": 1}}],
        [{"a": {"a": {}, "b": 1}}],
    ),
    "draft 4 ignores siblings": (
        DRAFT_4 | {"$defs": {"a": STRING}, "items": ref("a") | {"maxLength": 1}},
        [["abc"]],
        [[1]],
    ),
    "identifiers": (
        {
            "$id": "https://example.org/a/root",
            "$defs": {
                "x/~ y": NULL,
                "named": INTEGER | {"$anchor": "n"},
                "other": {"$id": "b/other", "$defs": {"named": STRING}} | ref("named"),
            },
            "prefixItems": [ref("x~1~0%20y"), {"$ref": "#n"}, {"$ref": "/a/b/other"}],
        },
        [[None, 1, "a"]],
        [[1], [None, "a"], [None, 1, 1]],
    ),
    "allOf keeps the document's order": (
        {"allOf": [{"properties": {"z": INTEGER}}, {"properties": {"y": {}, "z": {"minimum": 1}}}]}
        | {"required": ["a", "z"], "properties": {"a": {}}},
        [{"z": 1, "y": 1, "a": 1}],
        [{"z": 0, "a": 1}, {"z": 1}],
    ),
    "allOf with a closed branch": (
        {"allOf": [CLOSED | {"properties": {"a": {}}}, {"properties": {"b": {}}}]},
        [{"a": 1}],
        [{"b": 1}],
    ),
    "oneOf of scalars": (
        {"oneOf": [INTEGER, NUMBER | {"minimum": 2}, {"enum": ["a", "b"]}, {"const": "b"}]},
        [1, 2.5, "a"],
        [3, 1.5, "b"],
    ),
    "recursive oneOf": (
        {"oneOf": [INTEGER, operation("add"), operation("mul")]},
        [{"op": "add", "left": 1, "right": {"op": "mul", "left": 2, "right": 3}}],
        [{"op": "sub", "left": 1, "right": 2}],
    ),
    "oneOf of requirements": (
        OBJECT | {"properties": {"a": {}, "b": {}}, "oneOf": [{"required": [k]} for k in "ab"]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "oneOf of closed objects": (
        {"oneOf": [CLOSED | {"properties": {"a": {}, key: {}}} for key in "bc"]},
        [{"b": 1}, {"a": 1, "c": 1}],
        [{}, {"a": 1}, {"b": 1, "c": 1}],
    ),
    "oneOf of arrays": (
        {"oneOf": [ARRAY | {"items": item} for item in (STRING, INTEGER, NUMBER)]},
        [["a"], [1, 1.5]],
        [[], [1]],
    ),
    "not": ({"not": {"anyOf": [{"const": "a"}, INTEGER, OBJECT]}}, ["b", 1.5], ["a", 1.0, {}]),
    "if": (
        record(kind={"enum": ["n", "s"]}, value={})
        | {"if": {"properties": {"kind": {"const": "n"}}}}
        | {"then": {"properties": {"value": NUMBER}}, "else": {"properties": {"value": STRING}}},
        [{"kind": "n", "value": 1}, {"kind": "s", "value": ""}],
        [{"kind": "n", "value": ""}, {"kind": "s", "value": 1}],
    ),
    "dependencies": (
        {"properties": {"a": {}, "b": {}, "c": {}}}
        | {"dependentRequired": {"a": ["b"]}, "dependentSchemas": {"c": {"maxProperties": 1}}},
        [{"a": 1, "b": 1}, {"b": 1}, {"c": 1}, 1],
        [{"a": 1}, {"b": 1, "c": 1}],
    ),
    "unevaluated properties": (
        {"allOf": [{"properties": {"a": {}}}], "properties": {"b": {}}}
        | {"unevaluatedProperties": False},
        [{"a": 1, "b": 1}],
        [{"a": 1, "c": 1}],
    ),
}

# Schemas, each with words that its error must have.
ERRORS = [
    ("{", "not valid JSON"),
    ([], "must be an object or a boolean"),
    (False, "allows no value"),
    (INTEGER | {"minimum": 0.2, "maximum": 0.8}, "allows no value"),
    (record(a=STRING | {"pattern": "^a{3}$", "maxLength": 2}), "allows no value"),
    (record(a={"$ref": "#"}), "no text can match"),
    ({"anyOf": [NULL, {"$ref": "#"}]}, '"$ref" at #/anyOf/1 leads back to itself'),
    (record(a={"$ref": "other.json"}), '"$ref" at #/properties/a refers to other.json'),
    ({"items": {"type": "text"}}, '"type" at #/items must be string,'),
    ({"minLength": -1}, '"minLength" at # must be a whole number'),
    ({"properties": {"a": "string"}}, '"properties" at # has something other than an object'),
    (record(**{"a/b": {"uniqueItems": True}}), '"uniqueItems" at #/properties/a~1b cannot be'),
    ({"not": {"uniqueItems": True}}, '"uniqueItems" at #/not cannot be enforced within "not"'),
    ({"pattern": "(a)\\1"}, '"pattern" at # cannot be enforced: '),
    ({"format": "regex"}, '"format" at # is "regex", which cannot be enforced'),
    ({"multipleOf": 123457}, '"multipleOf" at # cannot be enforced'),
    ({"minProperties": 2}, '"minProperties" at # cannot be enforced'),
    ({"contains": {}, "maxContains": 2}, '"maxContains" at # cannot be enforced'),
    ({"unevaluatedItems": False}, '"unevaluatedItems" at # cannot be enforced'),
    ({"$dynamicRef": "#a"}, '"$dynamicRef" at # cannot be enforced'),
    (
        {"anyOf": [{"properties": {key: {}}} for key in "ab"], "unevaluatedProperties": False},
        '"unevaluatedProperties" at # cannot be enforced',
    ),
]

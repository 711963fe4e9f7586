"""No schema crashes or stalls the process that is given it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from lowprec import ConfigError, json_schema
from lowprec.decoding import schema_limits
from lowprec.json_schema import Schema
from tests.decoding.test_schemas import constrained


def chain(length, link=lambda reference: reference):
    links = {f"d{number}": link({"$ref": f"#/$defs/d{number + 1}"}) for number in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "string"}}}


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def optional_strings(count):
    return {"type": "object", "properties": {f"key{number}": {"type": "string"} for number in range(count)}}


REFUSED = {
    "a chain": (chain(1000), "levels deep"),
    "a chain, last link first": ({"$defs": dict(reversed(chain(1000)["$defs"].items()))}, "levels deep"),
    "a chain of objects": (chain(1000, lambda link: {"properties": {"a": link}}), "levels deep"),
    "nesting": (nested(150), "levels deep"),
    "itself": ({"$ref": "#"}, "back to itself"),
    "itself, in a union": ({"anyOf": [{"type": "null"}, {"$ref": "#"}]}, "back to itself"),
    "optional keys": (optional_strings(5000), "optional properties"),
    "a huge enum": ({"enum": list(range(100_000))}, "characters"),
    "a huge count": ({"type": "array", "minItems": 10**12}, "minItems is over"),
    "a malformed pattern": ({"type": "string", "pattern": "(a"}, "regex"),
    "a pattern that multiplies": ({"type": "string", "pattern": "^((a{200}){200}){200}$"}, "MB|seconds|fuel"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_schema_beyond_a_limit_is_refused(name):
    schema, cause = REFUSED[name]
    with pytest.raises(ConfigError, match=cause):
        constrained('"a"', schema)


def test_a_schema_that_compiles_slowly_is_refused(monkeypatch):
    monkeypatch.setattr(schema_limits, "MAX_SECONDS", 0.5)
    with pytest.raises(ConfigError, match="seconds to compile|MB"):
        constrained("{}", {"patternProperties": {f"^a{number}_.*": {} for number in range(1000)}})


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (chain(40), "a"),
        (nested(30), [[[]]]),
        (optional_strings(1000), {"key7": "a", "key999": "b"}),
        ({"enum": [f"label {number}" for number in range(5000)]}, "label 4321"),
        ({"type": "array", "maxItems": 2**32 - 1}, [1, 2]),
        ({"type": "string", "maxLength": 2**31 - 1}, "a" * 2000),
    ],
    ids=["chain", "nesting", "properties", "enum", "items", "length"],
)
def test_a_large_schema_within_the_limits_is_enforced(schema, value):
    assert json.loads(constrained(json.dumps(value), schema).text) == value


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": "^(a|aa)+$"}, "a" * 80 + "b"),
        ({"patternProperties": {"^(a|aa)+$": {}}, "additionalProperties": False}, {"a" * 80 + "b": 1}),
        (chain(40, lambda link: {"anyOf": [link, link]}), 7),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "$ref": "#"}, 7),
    ],
    ids=["pattern", "keys", "unions", "cycle"],
)
def test_checking_a_value_ends(schema, value, monkeypatch):
    monkeypatch.setattr(json_schema, "MAX_CHECK_SECONDS", 0.05)
    with pytest.raises(ConfigError, match="to check a value"):
        Schema(schema).fault(value)


KEYWORDS = st.sampled_from(
    """type properties required items prefixItems additionalProperties anyOf oneOf allOf enum const default $ref $defs
    minItems maxItems minLength maxLength minimum maximum exclusiveMinimum multipleOf pattern format propertyNames
    patternProperties discriminator propertyName a""".split()  # noqa: SIM905
)
WORDS = st.sampled_from(["object", "array", "string", "integer", "null", "a", "#", "#/$defs/a", "time", "(", "\\w"])
ANY_SCHEMAS = st.dictionaries(
    KEYWORDS,
    st.recursive(
        st.none() | st.booleans() | st.sampled_from([-1, 0, 2, 0.5, 1e300, 10**30]) | WORDS,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYWORDS, inner, max_size=3),
        max_leaves=6,
    ),
    max_size=4,
)


def test_any_schema_is_enforced_or_refused(monkeypatch):
    monkeypatch.setattr("lowprec.decoding.constraints._try_once", lambda schemas: 0)  # these are all small

    @settings(max_examples=300)
    @given(ANY_SCHEMAS)
    def check(schema):
        try:
            answer = constrained('{"a": [1]}', schema, max_new_tokens=12)
        except ConfigError as error:
            assert "schema" in str(error)
        else:
            is_well_formed = Draft202012Validator(Draft202012Validator.META_SCHEMA).is_valid(schema)
            if is_well_formed and not answer.cut_short:
                assert Schema(schema).fault(json.loads(answer.text)) is None

    check()

"""A constraint never changes an answer that was valid without it, and never lets an invalid one through."""

import datetime
import enum
import json
import pathlib
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib._pydantic import to_strict_json_schema

from lowprec import ConfigError
from lowprec.chat.prompts import Prompt
from lowprec.decoding.constraints import Grammar
from lowprec.json_schema import Schema
from tests.data.chat_styles import make_tokenizer
from tests.decoding.scripted import scripted_answer

TOKENIZER = make_tokenizer()
TEXTS = st.text('aö"\\/}\n東😀 ', max_size=4)
FLOATS = st.floats(allow_nan=False, allow_infinity=False, width=32)
LEAVES = st.sampled_from(
    [
        ({"type": "string"}, TEXTS),
        ({"type": "string", "maxLength": 4}, st.text("aö東", max_size=4)),
        ({"type": "integer"}, st.integers()),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, st.sampled_from([-(2**63), 7, 2**63 - 1])),
        ({"type": "number"}, FLOATS),
        ({"type": "number", "minimum": 0}, st.sampled_from([0, 1e-7, 0.5, 12.25, 3e20])),
        ({"type": "boolean"}, st.booleans()),
        ({"type": ["string", "null"]}, st.none() | TEXTS),
        ({"enum": ["Malmö", "a", 3, None]}, st.sampled_from(["Malmö", "a", 3, None])),
        ({"type": "string", "format": "date"}, st.dates().map(str)),
        ({}, st.none() | st.lists(st.dictionaries(TEXTS, st.integers(), max_size=2), max_size=2)),
    ]
)


@st.composite
def objects(draw, parts):
    fields = draw(st.dictionaries(st.sampled_from(["a", "ab", "b", "né", 'q"']), parts, max_size=4))
    required = [key for key in fields if draw(st.booleans())]
    schema = {"type": "object", "properties": {key: part for key, (part, _) in fields.items()}, "required": required}
    optional = {key: values for key, (_, values) in fields.items() if key not in required}
    if (others := draw(st.sampled_from([None, False, {"type": "integer"}]))) is not None:
        schema["additionalProperties"] = others
        optional |= {"other": st.integers()} if others else {}
    values = st.fixed_dictionaries({key: fields[key][1] for key in required}, optional=optional)
    return schema, values.flatmap(lambda value: st.permutations(list(value.items())).map(dict))


@st.composite
def arrays(draw, parts):
    (schema, values), least = draw(parts), draw(st.integers(0, 2))
    limits = {"minItems": least} | draw(st.sampled_from([{}, {"maxItems": 3}]))
    return {"type": "array", "items": schema} | limits, st.lists(values, min_size=least, max_size=3)


def containers(parts):
    pairs = st.tuples(parts, parts)
    unions = pairs.map(lambda two: ({"anyOf": [two[0][0], two[1][0]]}, two[0][1] | two[1][1]))
    tuples = pairs.map(
        lambda two: (
            {"type": "array", "prefixItems": [two[0][0], two[1][0]], "minItems": 2, "maxItems": 2},
            st.tuples(two[0][1], two[1][1]).map(list),
        )
    )
    return objects(parts) | objects(parts) | arrays(parts) | unions | tuples


SCHEMAS = containers(st.recursive(LEAVES, containers, max_leaves=4))
STYLES = st.sampled_from([{}, {"ensure_ascii": False}, {"indent": 2}, {"indent": "\t"}, {"separators": (",", ":")}])


def constrained(text, schema, **keys):
    return scripted_answer(TOKENIZER, Prompt([1]), text, json_schema=schema, **keys)


@settings(max_examples=150)
@given(SCHEMAS, STYLES, st.data())
def test_an_answer_that_is_valid_when_free_is_the_same_when_constrained(pair, style, data):
    schema, values = pair
    text = json.dumps(data.draw(values), **style)
    jsonschema.validate(json.loads(text), schema)
    assert constrained(text, schema).text == text


@settings(max_examples=100)
@given(SCHEMAS, SCHEMAS, st.data())
def test_any_other_answer_ends_valid_or_is_marked_as_cut_short(pair, other, data):
    answer = constrained(json.dumps(data.draw(other[1])), pair[0], max_new_tokens=200)
    assert answer.cut_short or jsonschema.Draft202012Validator(pair[0]).is_valid(json.loads(answer.text))


class Guest(pydantic.BaseModel):
    name: str
    phone: str | None = None


class Booking(pydantic.BaseModel):
    date: str | None
    people: int | None
    guests: list[Guest] = []
    confirmed: bool = False


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("{}", Booking(date=None, people=None)),
        ('{"people": 3, "date": "a }"}', Booking(date="a }", people=3)),
        ('{"guests": [{"name": "A"}], "people": 1}', Booking(date=None, people=1, guests=[Guest(name="A")])),
    ],
)
def test_keys_that_a_client_made_required_are_filled_in_and_not_asked_of_the_model(written, expected):
    text = constrained(written, schema := to_strict_json_schema(Booking)).text
    jsonschema.validate(json.loads(text), schema)
    assert Booking.model_validate_json(text) == expected


def test_a_model_that_would_not_begin_json_is_asked_every_key_in_order():
    schema = {"type": "object", "properties": {key: {"enum": [1, None]} for key in "cab"}, "required": list("abc")}
    assert list(json.loads(constrained("Sure!", schema | {"additionalProperties": False}).text)) == list("cab")


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    tricks: list["Dog"] = []


class Home(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    size: Annotated[int, pydantic.Field(ge=-(2**63), le=2**63 - 1)] = 0


@pytest.mark.parametrize(
    "written",
    [
        '{"pet": {"tricks": [{}], "kind": "dog"}, "size": 9223372036854775807}',
        '{"size": -9223372036854775808, "pet": {"lives": 9}}',
    ],
)
def test_a_discriminated_union_with_default_tags_and_the_whole_int64_range(written):
    home = Home.model_validate_json(constrained(written, Home.model_json_schema()).text)
    assert home.size == json.loads(written)["size"] and home.pet.kind == ("dog" if "dog" in written else "cat")


def test_an_integer_just_past_its_bound_is_not_let_through():
    schema = {"type": "integer", "minimum": 0, "maximum": 2**63 - 1}
    assert 0 <= int(constrained(str(2**63), schema).text) < 2**63


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Job(pydantic.BaseModel):
    tags: set[str]
    file: pathlib.Path
    counts: dict[Colour, int]


def test_a_tool_that_is_not_strict_may_have_keywords_that_cannot_be_enforced():
    function, stops = {"parameters": Job.model_json_schema()}, [TOKENIZER.eos_token_id]
    grammar = Grammar.of_call({"run": function}, TOKENIZER, stops)
    call = {"name": "run", "arguments": {"counts": {"blue": 2}, "file": "/a", "tags": ["x"]}}
    assert scripted_answer(TOKENIZER, Prompt([1]), json.dumps(call), grammar=grammar).text == json.dumps(call)
    with pytest.raises(ConfigError, match="uniqueItems"):
        Grammar.of_call({"run": function | {"strict": True}}, TOKENIZER, stops)


@pytest.mark.parametrize("written", ["card", " card", "\ncard", "card\n", "card_lost"])
def test_a_choice_is_kept_with_any_space_around_it(written):
    assert scripted_answer(TOKENIZER, Prompt([1]), written, choices=["card", "card_lost"]).text == written.strip()


def holding(annotation, *field):
    return pydantic.create_model("Holder", value=(annotation, *field) if field else annotation)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (datetime.datetime, "2024-05-01T19:30:00"),
        (datetime.datetime, "2024-05-01 19:30"),
        (datetime.datetime, "2024-05-01T19:30:00.25+0200"),
        (datetime.time, "19:30"),
        (datetime.timedelta, "-PT1.5S"),
        (uuid.UUID, "0123456789abcdef0123456789abcdef"),
        (int, 3.0),
        (Annotated[int, pydantic.Field(ge=1, le=500)], 3.0),
        (Literal[3, 33], 3.0),
        (Annotated[str, pydantic.Field(pattern=r"^\w+$")], "Åse"),
        (Annotated[str, pydantic.Field(pattern=r"^[\w ]{1,40}\d$")], "हिन्दी ३"),
    ],
)
def test_what_pydantic_accepts_passes_the_check_and_the_constraint_unchanged(annotation, value):
    model, text = holding(annotation), json.dumps({"value": value}, ensure_ascii=False)
    model.model_validate_json(text)
    assert Schema(model.model_json_schema()).fault(json.loads(text)) is None
    assert constrained(text, model.model_json_schema()).text == text


@pytest.mark.parametrize(
    ("keywords", "text"),
    [
        ({"format": "date-time"}, "tomorrow"),
        ({"format": "date"}, "2024-04-31"),
        ({"format": "time"}, "25:00"),
        ({"format": "ipv4"}, "1.2.3"),
        ({"pattern": r"^\W+$"}, "Å"),
    ],
)
def test_what_the_constraint_would_change_fails_the_check(keywords, text):
    schema = {"type": "string"} | keywords
    assert Schema(schema).fault(text)
    answer = constrained(json.dumps(text, ensure_ascii=False), schema, max_new_tokens=60)
    assert answer.cut_short or Schema(schema).fault(json.loads(answer.text)) is None


def test_a_list_from_a_default_factory_may_be_left_out():
    schema = to_strict_json_schema(holding(list[str], pydantic.Field(default_factory=list)))
    assert json.loads(constrained("{}", schema).text) == {"value": []}

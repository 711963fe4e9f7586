import enum
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowprec.config import RecipeConfig
from lowprec.config.parse import parse_config, to_yaml
from lowprec.config.schema import to_tree
from lowprec.config.yaml_text import parse_yaml, read_yaml
from lowprec.data import DatasetConfig
from lowprec.errors import ConfigError


@dataclass
class Optimizer:
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    _component_: str | None = None
    options: dict[str, Any] = field(default_factory=dict, metadata={"open": True})


@dataclass
class Lora:
    rank: int = 4
    targets: list[str] | None = None


class Colour(enum.Enum):
    red = 1
    blue = 2


@dataclass
class Config(RecipeConfig):
    prompt: str | None = field(default=None, metadata={"verbatim": True})
    note: str = ""
    steps: int | None = None
    resume: bool | str = False
    schedule: Literal["cosine", "linear"] = "cosine"
    colour: Colour = Colour.red
    cache: Path | None = None
    optimizer: Optimizer = field(default_factory=Optimizer)
    lora: Lora | None = None
    dataset: DatasetConfig = field(default_factory=lambda: DatasetConfig(source="sample_val"))


def parse(*overrides: str, yaml: str = "") -> Config:
    return parse_config(Config, parse_yaml(yaml, "test.yaml") or {}, overrides)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("optimizer.lr=1e-5", Config(optimizer=Optimizer(lr=1e-5))),
        ("optimizer.betas=[0.8, 0.9]", Config(optimizer=Optimizer(betas=(0.8, 0.9)))),
        ("optimizer.betas=(0.8,0.9)", Config(optimizer=Optimizer(betas=(0.8, 0.9)))),
        ("steps=1e3", Config(steps=1000)),
        ("steps=010", Config(steps=10)),
        ("steps=null", Config()),
        ("adapter=null", Config()),
        ("overwrite=True", Config(overwrite=True)),
        ("resume=true", Config(resume=True)),
        ("resume=out/step-1", Config(resume="out/step-1")),
        ("schedule=LINEAR", Config(schedule="linear")),
        ("colour=blue", Config(colour=Colour.blue)),
        ("cache=a/b", Config(cache=Path("a/b"))),
        ("lora.rank=8", Config(lora=Lora(rank=8))),
        ("lora={}", Config(lora=Lora())),
        ("lora.targets=q,v", Config(lora=Lora(targets=["q", "v"]))),
        ("dataset.max_examples=3", Config(dataset=DatasetConfig(source="sample_val", max_examples=3))),
        ("dataset.column_map.input=007", Config(dataset=DatasetConfig("sample_val", column_map={"input": "007"}))),
    ],
)
def test_an_override_takes_its_fields_type(override, expected):
    assert parse(override) == expected


@pytest.mark.parametrize("text", ["no", "007", "a: b", "1+1=2", "${x}", "null", "[1]", "???", "'q'", " # ", "\\${", ""])
def test_a_prompt_stays_as_typed(text):
    assert parse(f"prompt={text}", "note=${model}").prompt == text


def test_yaml_scalars_follow_the_field():
    cfg = parse(yaml="optimizer: {lr: 1e-5}\nprompt: no\nnote: 1.50\noutput_dir: 2024-01-02\nlora.rank: '2'")
    assert cfg == Config(
        optimizer=Optimizer(lr=1e-5), prompt="no", note="1.50", output_dir="2024-01-02", lora=Lora(rank=2)
    )


def test_tilde_restores_the_default_and_order_matters():
    yaml = "optimizer: {lr: 5}\nlora: {rank: 2}"
    assert parse("~optimizer.lr", "~lora", "~steps", yaml=yaml) == Config()
    assert parse("~lora", "lora.targets=[q]", yaml=yaml).lora == Lora(targets=["q"])
    assert parse("lora=null", yaml=yaml).lora is None


def test_interpolation_sees_overrides_defaults_and_the_environment(monkeypatch):
    monkeypatch.setenv("PLACE", "/data")
    cfg = parse("seed=7", "steps=${seed}", yaml="output_dir: ${oc.env:PLACE}/${dtype}-${seed}\nnote: \\${kept}")
    assert (cfg.output_dir, cfg.steps, cfg.note) == ("/data/auto-7", 7, "${kept}")


def test_a_component_collects_its_own_keys_and_writes_them_back_flat():
    cfg = parse("optimizer.momentum=0.9", "optimizer._component_=torch.optim.SGD", "optimizer.nesterov=true")
    assert cfg.optimizer.options == {"momentum": 0.9, "nesterov": True}
    assert to_tree(cfg)["optimizer"]["momentum"] == 0.9
    assert parse(yaml=to_yaml(to_tree(cfg), Config)) == cfg


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.lrr=1", "Did you mean 'optimizer.lr'"),
        ("optimiser.lr=1", "Did you mean 'optimizer.lr'"),
        ("lr=1", "Did you mean 'optimizer.lr'"),
        ("~stepz", "Did you mean 'steps'"),
        ("optimizer.momentum=0.9", "Unknown key 'optimizer.momentum'"),
        ("steps=1.5", "steps must be a whole number"),
        ("optimizer.lr=0,001", "optimizer.lr must be a number"),
        ("optimizer.lr=nan", "optimizer.lr must be a number"),
        ("optimizer.lr=", "optimizer.lr has no value"),
        ("optimizer.betas=[1]", "list. of 2"),
        ("schedule=step", "one of cosine, linear"),
        ("dataset=a.jsonl", "dataset.source=VALUE"),
        ("steps", "not an override"),
        ("note=${nothing}", "Cannot resolve note"),
        ("note=${output_dir}/x", "Cannot resolve note"),
        ("note=${note}", "Cannot resolve note"),
        ("note=${", "Cannot resolve note"),
        ("seed=-1", "seed must be"),
        ("dataset.column_map.question=input", "no role 'question'"),
    ],
)
def test_a_mistake_names_its_cause(override, message):
    with pytest.raises(ConfigError, match=message):
        parse(override)


@settings(derandomize=True, max_examples=80, deadline=None, database=None)
@given(st.text() | st.lists(st.sampled_from(["$", "{", "}", "\\", "${seed}", "???", "null", "1e5", "\n"])).map("".join))
def test_saved_yaml_reads_back_any_text(text):
    cfg = Config(prompt=text, note=text, adapter=text, lora=Lora(targets=[text]))
    assert parse(yaml=to_yaml(to_tree(cfg), Config)) == cfg


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    (path := tmp_path / "c.yaml").write_bytes("prompt: |\r\n  café\r\n  b\r\n\r\nseed: 3 \r\n".encode(encoding))
    assert parse_config(Config, read_yaml(path)) == Config(prompt="café\nb\n", seed=3)


LAUGHS = "a0: &a0 [x,x,x,x,x,x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"prompt: caf\xe9", "not UTF-8"),
        (b"lora:\n\trank: 1", "line 2"),
        (b"seed: 1\nseed: 2", "line 2.*seed is set twice"),
        (b"seed:1", "space after each colon"),
        (b"a: !!python/object/apply:os.getcwd []", "not supported"),
        (b"#" * 300_000, "256 KiB"),
        (b"a: " + b"[" * 5000, "20 levels"),
        (b"a: &a [*a]", "20 levels"),
        (LAUGHS.encode(), "10,000 values"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused(tmp_path, content, message):
    (path := tmp_path / "c.yaml").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        read_yaml(path)


def test_references_that_multiply_are_refused():
    with pytest.raises(ConfigError, match="expand"):
        parse("note=" + "${model}" * 100, "model=" + "${dtype}" * 100)

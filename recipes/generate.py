"""Answer a prompt, a file of prompts, or a conversation. Only the answers go to stdout."""

import io
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from lowprec import ConfigError, get_device, get_dtype
from lowprec.config import RecipeConfig, announce, check_output, command_line, open_output
from lowprec.data import Prompt, Prompter, read_records
from lowprec.decoding import Answer, AnswerForm, Chat, Decoder, Generation, Sampling, check_prompt
from lowprec.models import ModelSource, load_for_decoding, open_for_decoding
from lowprec.notices import notice


@dataclass
class Config(Generation, RecipeConfig):
    prompt: str = field(default="Why is the sky blue?", metadata={"verbatim": True})
    system: str | None = field(default=None, metadata={"verbatim": True})
    chat: bool = True
    prompts_file: str | None = None
    batch_size: int = 1
    interactive: bool = False
    as_trained: bool = True


def read_prompts(cfg: Config, prompter: Prompter) -> Iterator[tuple[str, Prompt]]:
    """Each prompt, with where it is from."""
    if cfg.prompts_file is not None:
        for where, row in read_records(cfg.prompts_file, prompter.expected_columns):
            yield f"{where}: the prompt", prompter.of_row(row, where)
    elif cfg.interactive:
        yield "The system prompt", prompter.of("Hi")
    else:
        yield "The prompt", prompter.of(cfg.prompt)


def prepare(cfg: Config) -> tuple[Sampling, AnswerForm, ModelSource, list[Prompt]]:
    """Make every check that needs no weights, and tokenize the prompts."""
    cfg.sampling(cfg.seed)
    if cfg.interactive and (cfg.prompts_file is not None or cfg.n > 1):
        raise ConfigError(f"interactive and {'n' if cfg.n > 1 else 'prompts_file'} are both set. Choose one.")
    if cfg.batch_size < 1:
        raise ConfigError(f"batch_size must be at least 1, not {cfg.batch_size}.")
    check_output(cfg)
    source = open_for_decoding(cfg.model, cfg.adapter, cfg.trust_remote_code)
    generation = cfg.for_model(source, cfg.as_trained, cfg.chat)
    sampling, form = generation.sampling(cfg.seed), generation.form(source)
    remembered = source.remembered if cfg.as_trained else None
    prompts = []
    for where, prompt in read_prompts(
        cfg, Prompter(source.tokenizer, remembered, cfg.system, cfg.chat, generation.template_args)
    ):
        if prompt.ids or cfg.prompts_file is None:
            check_prompt(prompt.ids, source.context_length, where)
        source.check_tokens([prompt.ids], where)
        prompts.append(prompt)
    if not any(prompt.ids for prompt in prompts):
        raise ConfigError(f'{cfg.prompts_file} holds no prompts. Write a line such as {{"prompt": "Hello"}} for each.')
    if cfg.prompt != Config.prompt and (cfg.interactive or cfg.prompts_file is not None):
        notice(f"prompt is not used, as {'interactive' if cfg.interactive else 'prompts_file'} is set.")
    if blank := sum(not prompt.ids for prompt in prompts):
        notice(f"{blank:,} row(s) of {cfg.prompts_file} are blank, and get an empty completion.")
    if sampling.temperature == 0 and (cfg.top_k or (cfg.top_p or 1) < 1 or cfg.min_p or cfg.n > 1):
        notice("top_k, top_p, min_p and n change nothing at temperature=0, which takes the likeliest token.")
    return sampling, form, source, prompts


def check(cfg: Config) -> dict[str, Any]:
    dtype = get_dtype(cfg.dtype, get_device(cfg.device, decoding=True))
    sampling, _, source, prompts = prepare(cfg)
    asked = source.context_length or 0 if cfg.interactive else max(len(prompt.ids) for prompt in prompts)
    longest = asked + sampling.max_new_tokens
    tokens = min(longest, source.context_length or longest) * min(cfg.batch_size, len(prompts) * cfg.n)
    return {"parameters": source.parameter_count, "peak_memory_bytes": source.inference_bytes(dtype, tokens)}


def output_line(cfg: Config, prompt: Prompt, answer: Answer, number: int, form: AnswerForm) -> str:
    """The row's own columns, and then the answer. A column that has a name of ours is kept as `input_NAME`."""
    ours: dict[str, Any] = {"completion": answer.text}
    if answer.reasoning:
        ours["reasoning"] = answer.reasoning
    if cfg.n > 1:
        ours["sample"] = number
    if prompt.may_call:
        ours["tool_calls"] = answer.tool_calls
    if answer.cut_short and form.grammar:
        ours["cut_short"] = True
    line = {f"input_{name}" if name in ours else name: value for name, value in prompt.columns.items()}
    names = {name.lower(): name for name in line}
    if "prompt" not in line and (asked := names.get("prompt") or names.get("text")):
        line = {"prompt": line[asked]} | line
    return json.dumps(line | ours, default=str)


def show_reasoning(piece: str) -> None:
    print(piece, end="", file=sys.stderr, flush=True)


def show(pieces: Iterator[str]) -> str:
    text = ""
    for piece in pieces:
        print(piece, end="", flush=True)
        text += piece
    print(flush=True)
    return text


def answer(chat: Chat, text: str, transcript: list[dict[str, str]]) -> None:
    """Show the answer to `text`, and add both to `transcript`, even if Ctrl-C cuts the answer short."""
    shown = ""
    try:
        for piece in chat.reply(text, show_reasoning):
            shown += piece
            print(piece, end="", flush=True)
    except KeyboardInterrupt:
        transcript += [{"role": "user", "content": text}, {"role": "assistant", "content": shown}]
        raise
    transcript += chat.messages[-2:]
    print(flush=True)


def converse(chat: Chat, transcript: list[dict[str, str]]) -> None:
    """Chat until Ctrl-D. `transcript` gets every turn, including those that `chat` forgets when its context fills."""
    notice("Type a message and press Enter. Ctrl-D ends the chat.")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # a stray byte then costs one message, not the chat
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        try:
            if line.strip():
                answer(chat, line.strip(), transcript)
        except ConfigError as error:  # one bad message should not cost the conversation
            notice(str(error))


def main(cfg: Config) -> dict[str, Any]:
    device = get_device(cfg.device, decoding=True)
    dtype = get_dtype(cfg.dtype, device)
    sampling, form, source, prompts = prepare(cfg)
    announce(device, dtype)

    with open_output(cfg, "generate", optional=True, models=[source]) as output:
        decoder = Decoder(load_for_decoding(source, device, dtype), source.tokenizer, sampling, form)
        report: dict[str, Any]
        if cfg.interactive:
            report = {"messages": []}
            try:
                remembered = source.remembered if cfg.as_trained else None
                arguments = cfg.for_model(source, cfg.as_trained, cfg.chat).template_args
                converse(Chat(decoder, cfg.system, cfg.chat, arguments, remembered), report["messages"])
            except KeyboardInterrupt:
                output.write_report(report | decoder.report())
                raise
        elif cfg.prompts_file is not None or cfg.n > 1:
            report = {"completions": []}
            for prompt, answers in zip(prompts, decoder.answers(prompts, cfg.batch_size), strict=True):
                for number, each in enumerate(answers or [Answer("", "")] * cfg.n):
                    print(output_line(cfg, prompt, each, number, form), flush=True)
                    report["completions"].append(each.text)
        else:
            report = {"completion": show(decoder.stream(prompts[0], show_reasoning))}
        report |= decoder.report() | {"cut_short": decoder.cut_short}
        output.write_report(report)

    if decoder.cut_short:
        notice(f"{decoder.cut_short} answer(s) cut short by max_new_tokens={sampling.max_new_tokens} or the context.")
    if speed := report["decode_tokens_per_second"]:
        reading = report["prompt_tokens_per_second"]
        notice(f"Wrote {report['new_tokens']:,} tokens at {speed:.1f} tokens/s; read the prompt at {reading:.0f}.")
    if not cfg.interactive and cfg.prompts_file is None:
        kept = [f"{key}={value}" for key in ("model", "adapter", "system") if (value := getattr(cfg, key))]
        kept += [f"template_args.{name}={json.dumps(value)}" for name, value in (cfg.template_args or {}).items()]
        kept += [f"{key}=false" for key in ("chat", "as_trained") if not getattr(cfg, key)]
        kept += ["trust_remote_code=true"] if cfg.trust_remote_code else []
        notice(f"Next: {command_line('generate', *kept, 'interactive=true')}")
    return report

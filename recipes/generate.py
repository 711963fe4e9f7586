"""Answer a prompt, a file of prompts, or a conversation. Only the answers go to stdout."""

import functools
import io
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from lowprec import ConfigError, get_device, get_dtype
from lowprec.config import RecipeConfig, announce, check_output, command_line, open_output
from lowprec.data import prompt_ids, read_records
from lowprec.decoding import Chat, Decoder, Sampling, check_prompt
from lowprec.models import ModelSource, load_for_decoding, open_model
from lowprec.notices import notice


@dataclass
class Config(RecipeConfig):
    prompt: str = field(default="Why is the sky blue?", metadata={"verbatim": True})
    system: str | None = field(default=None, metadata={"verbatim": True})
    chat: bool = True
    prompts_file: str | None = None
    batch_size: int = 1
    interactive: bool = False
    max_new_tokens: int = 256
    min_new_tokens: int = 0
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    template_args: dict[str, Any] | None = None


def read_prompts(cfg: Config) -> Iterator[tuple[str, Any, Any]]:
    """Where each prompt is from, its text, and its system prompt."""
    if cfg.prompts_file is not None:
        unused: dict[str, None] = {}
        for where, record in read_records(cfg.prompts_file, ("prompt", "text")):
            prompt = record.get("prompt", record.get("text"))
            if prompt is None:
                raise ConfigError(f'{where} has no "prompt". Write a line such as {{"prompt": "Hello"}} for each.')
            used = ("prompt" if "prompt" in record else "text", "system")
            unused |= dict.fromkeys(column for column in record if column not in used)
            yield f"{where}: the prompt", prompt, record.get("system") or cfg.system
        if unused:
            notice(f"Not using these columns of {cfg.prompts_file}: {', '.join(unused):.300}.")
    elif not cfg.interactive:
        yield "The prompt", cfg.prompt, cfg.system


def prepare(cfg: Config) -> tuple[Sampling, ModelSource, list[tuple[str, list[int]]]]:
    """Make every check that needs no weights, and tokenize the prompts."""
    sampling = Sampling(cfg.max_new_tokens, cfg.min_new_tokens, cfg.temperature, cfg.top_k, cfg.top_p, cfg.seed)
    if cfg.interactive and cfg.prompts_file is not None:
        raise ConfigError("interactive and prompts_file are both set. Choose one.")
    if cfg.batch_size < 1:
        raise ConfigError(f"batch_size must be at least 1, not {cfg.batch_size}.")
    check_output(cfg)
    records = list(read_prompts(cfg))
    if not records and not cfg.interactive:
        raise ConfigError(f'{cfg.prompts_file} holds no prompts. Write a line such as {{"prompt": "Hello"}} for each.')
    source = open_model(cfg.model, cfg.adapter, cfg.trust_remote_code)
    ask = functools.partial(prompt_ids, source.tokenizer, chat=cfg.chat, template_args=cfg.template_args)
    prompts = []
    for where, prompt, system in records:
        if not isinstance(prompt, str) or not isinstance(system, str | None):
            raise ConfigError(f"{where} or its system prompt is not text. Put it in quotes.")
        ids = ask(prompt, system) if prompt.strip() else []
        check_prompt(ids, source.context_length, where)
        source.check_tokens([ids], where)
        prompts.append((prompt, ids))
    if cfg.interactive:
        check_prompt(ask("Hi", cfg.system), source.context_length, "The system prompt")
    if cfg.prompt != Config.prompt and (cfg.interactive or cfg.prompts_file is not None):
        notice(f"prompt is not used, as {'interactive' if cfg.interactive else 'prompts_file'} is set.")
    if cfg.temperature == 0 and (cfg.top_k or cfg.top_p < 1):
        notice("top_k and top_p change nothing at temperature=0, which takes the likeliest token.")
    return sampling, source, prompts


def check(cfg: Config) -> dict[str, Any]:
    dtype = get_dtype(cfg.dtype, get_device(cfg.device))
    _, source, prompts = prepare(cfg)
    longest = max((len(ids) for _, ids in prompts), default=source.context_length or 0) + cfg.max_new_tokens
    tokens = min(longest, source.context_length or longest) * max(1, min(cfg.batch_size, len(prompts)))
    return {"parameters": source.parameter_count, "peak_memory_bytes": source.inference_bytes(dtype, tokens)}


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
        for piece in chat.reply(text):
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
    device = get_device(cfg.device)
    dtype = get_dtype(cfg.dtype, device)
    sampling, source, prompts = prepare(cfg)
    announce(device, dtype)

    with open_output(cfg, "generate", optional=True, models=[source]) as output:
        decoder = Decoder(load_for_decoding(source, device, dtype), source.tokenizer, sampling)
        report: dict[str, Any]
        if cfg.interactive:
            report = {"messages": []}
            try:
                converse(Chat(decoder, cfg.system, cfg.chat, cfg.template_args), report["messages"])
            except KeyboardInterrupt:
                output.write_report(report | decoder.report())
                raise
        elif cfg.prompts_file is not None:
            report = {"completions": []}
            completions = decoder.complete([ids for _, ids in prompts], cfg.batch_size)
            for (prompt, _), completion in zip(prompts, completions, strict=True):
                print(json.dumps({"prompt": prompt, "completion": completion}), flush=True)
                report["completions"].append(completion)
        else:
            report = {"completion": show(decoder.stream(prompts[0][1]))}
        report |= decoder.report()
        output.write_report(report)

    if decoder.cut_short:
        notice(
            f"{decoder.cut_short} answer(s) cut short by max_new_tokens={cfg.max_new_tokens} or the model's context."
        )
    if speed := report["decode_tokens_per_second"]:
        reading = report["prompt_tokens_per_second"]
        notice(f"Wrote {report['new_tokens']:,} tokens at {speed:.1f} tokens/s; read the prompt at {reading:.0f}.")
    if not cfg.interactive and cfg.prompts_file is None:
        kept = [f"{key}={value}" for key in ("model", "adapter", "system") if (value := getattr(cfg, key))]
        kept += [f"template_args.{name}={json.dumps(value)}" for name, value in (cfg.template_args or {}).items()]
        kept += [] if cfg.chat else ["chat=false"]
        kept += ["trust_remote_code=true"] if cfg.trust_remote_code else []
        notice(f"Next: {command_line('generate', *kept, 'interactive=true')}")
    return report

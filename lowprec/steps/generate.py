"""The steps of `generate`. Only the answers go to stdout."""

import io
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from lowprec.chat.prompts import Prompt
from lowprec.config.common import RecipeConfig, command_line
from lowprec.config.output import check_output
from lowprec.config.schema import setting
from lowprec.decoding.answers import Answer
from lowprec.decoding.backends import load_for_decoding
from lowprec.decoding.chat import Chat
from lowprec.decoding.decoder import Decoder
from lowprec.decoding.encoder import EncoderModel, TextReader, check_label_keys, require_head
from lowprec.decoding.generation import Generation
from lowprec.decoding.request import check_prompt
from lowprec.errors import ConfigError
from lowprec.labels.classification import Classification
from lowprec.models.source import Source
from lowprec.notices import notice
from lowprec.readers.columns import as_spelled
from lowprec.readers.files import read_records
from lowprec.training_info.prompter import Prompter


@dataclass
class GenerateConfig(Generation, RecipeConfig):
    """The keys of `generate`."""

    prompt: str = setting("Why is the sky blue?", "What to ask", common=True, verbatim=True)
    system: str | None = setting(None, "A system prompt", verbatim=True)
    chat: bool = setting(True, "false continues the prompt as plain text")
    prompts_file: str | None = setting(None, "A file of prompts, in place of prompt", common=True)
    batch_size: int = setting(1, "Prompts of that file decoded together")
    interactive: bool = setting(False, "Chat in the terminal", common=True)
    as_trained: bool = setting(True, "Ask a fine-tune as it was trained")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.sampling(self.seed)
        if self.interactive and (self.prompts_file is not None or self.n > 1):
            raise ConfigError(f"interactive and {'n' if self.n > 1 else 'prompts_file'} are both set. Choose one.")
        if self.batch_size < 1:
            raise ConfigError(f"batch_size must be at least 1, not {self.batch_size}.")


def _show_reasoning(piece: str) -> None:
    print(piece, end="", file=sys.stderr, flush=True)


def _after_columns(columns: dict[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
    """A row's own columns, and then the answer. A column that has a name of ours is kept as `input_NAME`."""
    line = {f"input_{name}" if name in ours else name: value for name, value in columns.items()}
    names = {name.lower(): name for name in line}
    if "prompt" not in line and (asked := names.get("prompt") or names.get("text")):
        line = {"prompt": line[asked]} | line
    return line | ours


def _typed_messages(reply: Callable[[str], None]) -> None:
    """Give `reply` each line that is typed, until Ctrl-D."""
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
                reply(line.strip())
        except ConfigError as error:  # one bad message should not cost the conversation
            notice(str(error))


class Generator:
    """Answers a prompt, a file of prompts or a conversation. `Generator.Config` has the keys."""

    Config: TypeAlias = GenerateConfig

    @staticmethod
    def of(cfg: GenerateConfig, source: Any, device: torch.device, dtype: torch.dtype) -> "Generator":
        """The one for that kind of model."""
        return _BY_KIND[source.kind](cfg, source, device, dtype)

    def __init__(self, cfg: GenerateConfig, source: Source, device: torch.device, dtype: torch.dtype) -> None:
        check_output(cfg)
        self.cfg, self.source, self.device, self.dtype = cfg, source, device, dtype
        generation = cfg.for_model(source, cfg.as_trained, cfg.chat)
        self._sampling, self._form = generation.sampling(cfg.seed), generation.form(source)
        info = source.training_info if cfg.as_trained else None
        self._prompter = Prompter(
            source.tokenizer, info, cfg.system, cfg.chat, generation.template_args, source.context_length
        )
        self._prompts = self._read_prompts()
        self._answers: dict[str, Any] = {}  # for the report
        if cfg.prompt != GenerateConfig.prompt and (cfg.interactive or cfg.prompts_file is not None):
            notice(f"prompt is not used, as {'interactive' if cfg.interactive else 'prompts_file'} is set.")
        if self._sampling.temperature == 0 and (cfg.top_k or (cfg.top_p or 1) < 1 or cfg.min_p or cfg.n > 1):
            notice("top_k, top_p, min_p and n change nothing at temperature=0, which takes the likeliest token.")

    def _checked(self, prompt: Prompt, where: str) -> Prompt:
        check_prompt(prompt.ids, self.source.context_length, where)
        self.source.check_tokens([prompt.ids], where)
        return prompt

    def _read_prompts(self) -> list[Prompt]:
        path, prompter = self.cfg.prompts_file, self._prompter
        if self.cfg.interactive:
            return [self._checked(prompter.of("Hi"), "The system prompt")]
        if path is None:
            return [self._checked(prompter.of(self.cfg.prompt), "The prompt")]
        prompts = []
        for where, row in read_records(path, prompter.expected_columns):
            prompt = prompter.of_row(row, where)
            prompts.append(self._checked(prompt, f"{where}: the prompt") if prompt.ids else prompt)
        blank = sum(not prompt.ids for prompt in prompts)
        if blank == len(prompts):
            raise ConfigError(f'{path} holds no prompts. Write a line such as {{"prompt": "Hello"}} for each.')
        if blank:
            notice(f"{blank:,} row(s) of {path} are blank, and get an empty completion.")
        return prompts

    def facts(self) -> dict[str, Any]:
        """What `tune validate` prints."""
        cfg, context = self.cfg, self.source.context_length
        asked = (context or 0) if cfg.interactive else max(len(prompt.ids) for prompt in self._prompts)
        longest = asked + self._sampling.max_new_tokens
        tokens = min(longest, context or longest) * min(cfg.batch_size, len(self._prompts) * cfg.n)
        whole = self.source.whole
        return {"parameters": whole.parameter_count, "peak_memory_bytes": whole.inference_bytes(self.dtype, tokens)}

    def load_model(self) -> None:
        backend = load_for_decoding(self.source, self.device, self.dtype)
        self._decoder = Decoder(backend, self.source.tokenizer, self._sampling, self._form)

    def answer(self) -> None:
        """Stream the answer to the one prompt."""
        self._answers = {"completion": ""}
        for piece in self._decoder.stream(self._prompts[0], _show_reasoning):
            print(piece, end="", flush=True)
            self._answers["completion"] += piece
        print(flush=True)

    def answer_each(self) -> None:
        """Print a JSON line for each answer to each prompt."""
        self._answers = {"completions": []}
        blank = [Answer("", "")] * self.cfg.n
        answered = self._decoder.answers(self._prompts, self.cfg.batch_size)
        for prompt, answers in zip(self._prompts, answered, strict=True):
            for number, answer in enumerate(answers or blank):
                print(json.dumps(self._line(prompt, answer, number), default=str), flush=True)
                self._answers["completions"].append(answer.text)

    def _line(self, prompt: Prompt, answer: Answer, number: int) -> dict[str, Any]:
        ours: dict[str, Any] = {"completion": answer.text}
        if answer.reasoning:
            ours["reasoning"] = answer.reasoning
        if self.cfg.n > 1:
            ours["sample"] = number
        if prompt.may_call:
            ours["tool_calls"] = answer.tool_calls
        if answer.cut_short and self._form.grammar:
            ours["cut_short"] = True
        if classified := answer.classification:
            ours |= {"confidence": classified.confidence, "needs_review": classified.needs_review}
        return _after_columns(prompt.columns, ours)

    def converse(self) -> None:
        """Chat until Ctrl-D. The report gets every turn, including those that the model forgets."""
        chat, self._answers = Chat(self._decoder, self._prompter), {"messages": []}
        _typed_messages(lambda text: self._reply(chat, text))

    def _reply(self, chat: Chat, text: str) -> None:
        written = ""
        try:
            for piece in chat.reply(text, _show_reasoning):
                written += piece
                print(piece, end="", flush=True)
        except KeyboardInterrupt:
            self._answers["messages"] += [{"role": "user", "content": text}, {"role": "assistant", "content": written}]
            raise
        self._answers["messages"] += chat.messages[-2:]
        print(flush=True)

    def report(self) -> dict[str, Any]:
        """The answers so far, with counts and speeds."""
        return self._answers | self._decoder.report() | {"cut_short": self._decoder.cut_short}

    def print_summary(self) -> None:
        cfg, report = self.cfg, self.report()
        if cut := report["cut_short"]:
            notice(f"{cut} answer(s) cut short by max_new_tokens={self._sampling.max_new_tokens} or the context.")
        if speed := report["decode_tokens_per_second"]:
            reading = f"read the prompt at {report['prompt_tokens_per_second']:.0f}"
            notice(f"Wrote {report['new_tokens']:,} tokens at {speed:.1f} tokens/s; {reading}.")
        if not cfg.interactive and cfg.prompts_file is None:
            kept = [f"{key}={value}" for key in ("model", "adapter", "system") if (value := getattr(cfg, key))]
            kept += [f"template_args.{name}={json.dumps(value)}" for name, value in (cfg.template_args or {}).items()]
            kept += [f"{key}=false" for key in ("chat", "as_trained") if not getattr(cfg, key)]
            kept += ["trust_remote_code=true"] if cfg.trust_remote_code else []
            notice(f"Next: {command_line('generate', *kept, 'interactive=true')}")


class LabelGenerator(Generator):
    """An encoder's answer is a label, and each message of a chat is a text by itself."""

    def __init__(self, cfg: GenerateConfig, source: Any, device: torch.device, dtype: torch.dtype) -> None:
        check_output(cfg)
        self.cfg, self.source, self.device, self.dtype = cfg, source, torch.device("cpu"), dtype
        self._encoder, self._answers = source, {}
        check_label_keys(cfg, require_head(source).labels)
        if cfg.system:
            notice("system is not used: a classifier reads only the text.")
        read = TextReader(source, cfg.as_trained)
        self._rows: list[Any] = [] if cfg.interactive else [cfg.prompt]
        if cfg.prompts_file is not None:
            records = list(read_records(cfg.prompts_file, read.expected_columns))
            self._rows, texts = [row for _, row in records], [read(row, None, where) for where, row in records]
            if not any(texts):
                raise ConfigError(f'{cfg.prompts_file} holds no prompts. Write a line such as {{"prompt": "Hello"}}.')
            if blank := texts.count(None):
                notice(f"{blank:,} row(s) of {cfg.prompts_file} are blank, and get an empty completion.")
        elif self._rows and read(cfg.prompt, None, "The prompt") is None:
            raise ConfigError("The prompt is empty. Give a text to classify.")

    def facts(self) -> dict[str, Any]:
        source = self._encoder
        return {"parameters": source.parameter_count, "peak_memory_bytes": source.inference_bytes(self.dtype, 0)}

    def load_model(self) -> None:
        self._model = EncoderModel(self._encoder, self.cfg.as_trained)

    def _say(self, text: str) -> Classification:
        [answer] = self._model.classify([text])
        print(answer.text, flush=True)
        causes = {"it is unlike the training data": answer.is_unfamiliar, "it was truncated": answer.is_truncated}
        cause = next((cause for cause, holds in causes.items() if holds), "that is below the threshold")
        notice(
            f"Confidence {answer.confidence:.3f}" + (f"; it needs review, as {cause}." if answer.needs_review else ".")
        )
        return answer

    def answer(self) -> None:
        self._answers = _label_fields(self._say(self.cfg.prompt))

    def answer_each(self) -> None:
        self._answers = {"completions": []}
        for row, answer in zip(self._rows, self._model.classify(self._rows), strict=True):
            columns = as_spelled(row) if isinstance(row, dict) else {}
            for number in range(self.cfg.n):
                ours = _label_fields(answer) | ({"sample": number} if self.cfg.n > 1 else {})
                print(json.dumps(_after_columns(columns, ours), default=str), flush=True)
                self._answers["completions"].append(answer.text)

    def converse(self) -> None:
        self._answers = {"messages": []}

        def reply(text: str) -> None:
            answer = self._say(text).text
            self._answers["messages"] += [{"role": "user", "content": text}, {"role": "assistant", "content": answer}]

        _typed_messages(reply)

    def report(self) -> dict[str, Any]:
        return self._answers | {"cut_short": 0, "decode_tokens_per_second": None}


def _label_fields(answer: Classification) -> dict[str, Any]:
    fields = {"completion": answer.text, "confidence": answer.confidence, "needs_review": answer.needs_review}
    return fields | ({"truncated": True} if answer.is_truncated else {})


_BY_KIND: dict[str, type[Generator]] = {"causal_lm": Generator, "encoder": LabelGenerator}

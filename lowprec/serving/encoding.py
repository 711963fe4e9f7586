"""Serving an encoder: its embeddings and, if it has a head, its labels."""

import base64
import functools
import math
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from starlette.responses import Response

from lowprec.decoding.encoder import EncoderModel, TextReader, check_label_keys
from lowprec.decoding.generation import Generation
from lowprec.labels.classification import Classification
from lowprec.models.encoder_source import AnyEncoder
from lowprec.notices import notice_once
from lowprec.serving.batcher import Batcher, Operation, Order
from lowprec.serving.bodies import ChatBody, ClassifyBody, EmbeddingsBody, Json, ResponsesBody
from lowprec.serving.chats import Chat, constraint_keys, offered_tools
from lowprec.serving.deltas import Delta, Usage
from lowprec.serving.exchange import Endpoint, Exchange, in_thread, json_response, promise
from lowprec.serving.listings import BYTES_A_NUMBER, classified, listing, marked
from lowprec.serving.logprobs import entry
from lowprec.serving.refusal import Refusal
from lowprec.serving.replies import ChatReply, Reply
from lowprec.serving.responses import ResponseReply
from lowprec.serving.settings import ServerConfig

_BATCH_TOKENS = 1024
_CHARACTERS_A_TOKEN = 4  # about, for filling a batch
_WORKING_WIDTHS = 32  # fp32 values for a token in a layer, as a multiple of the model's width
_FEW_NUMBERS = 5000  # a reply with no more is quicker to write than to hand to a thread


class _Embedding(NamedTuple):
    vector: np.ndarray
    tokens: int
    is_truncated: bool


class EncoderService:
    def __init__(self, cfg: ServerConfig, source: AnyEncoder) -> None:
        self._cfg, self._source, self._read = cfg, source, TextReader(source, cfg.as_trained)
        if source.labels:
            check_label_keys(cfg, source.labels)
        self._batcher = Batcher(_BATCH_TOKENS)

    def peak_bytes(self, dtype: torch.dtype) -> int:
        """A text may have a token for each character, and a batch's last text may be a whole context."""
        tokens = _BATCH_TOKENS * _CHARACTERS_A_TOKEN + self._source.context_length
        working = tokens * _WORKING_WIDTHS * self._source.encoder_spec.width * torch.float32.itemsize
        return self._source.inference_bytes(dtype, 0) + working

    def load(self, device: torch.device, dtype: torch.dtype) -> EncoderModel:
        return EncoderModel(self._source, self._cfg.as_trained)

    def start(self, model: EncoderModel) -> tuple[dict[str, Endpoint], Callable[[threading.Event], None]]:
        self._model = model
        self._embedders = {kind: functools.partial(self._embed, kind) for kind in ("document", "query")}
        endpoints: dict[str, Endpoint] = {"/embeddings": self._embeddings}
        if model.labels:
            endpoints["/classify"] = self._classify
            endpoints["/chat/completions"] = functools.partial(self._chat, ChatBody, ChatReply)
            endpoints["/responses"] = functools.partial(self._chat, ResponsesBody, ResponseReply)
        return endpoints, self._batcher.run

    async def _results(self, exchange: Exchange, operation: Operation, texts: list[Any], numbers: int) -> list[Any]:
        """A result for each text. `numbers` is how many the reply will hold for one."""
        exchange.hold_bytes(len(texts) * (numbers + 10) * BYTES_A_NUMBER)
        future, settle = promise()
        sizes = [min(2 + len(str(text)) // _CHARACTERS_A_TOKEN, self._model.max_tokens) for text in texts]
        self._batcher.add(order := Order(operation, texts, sizes, settle))
        exchange.held.callback(setattr, order, "is_cancelled", True)
        results = await exchange.while_connected(future)
        exchange.ticket.end_answer()
        exchange.visit.usage = Usage(prompt=sum(result.tokens for result in results))
        return results

    async def _listing(
        self, exchange: Exchange, item: Callable[[Any], Json], results: list[Any], numbers: int
    ) -> Response:
        def write() -> Response:
            return json_response(listing(map(item, results), self._cfg.model, exchange.visit.usage.prompt))

        return write() if len(results) * numbers <= _FEW_NUMBERS else await in_thread(write)

    def _embed(self, kind: str, texts: list[str]) -> list[_Embedding]:
        encoded = self._model.tokenizer.encode(texts, kind)
        if any(text.is_truncated for text in encoded):
            notice_once(f"A text is longer than the {self._model.max_tokens:,} tokens that are read of each.")
        pairs = zip(self._model.embed_tokens(encoded), encoded, strict=True)
        return [_Embedding(vector, len(text.ids), text.is_truncated) for vector, text in pairs]

    async def _embeddings(self, exchange: Exchange) -> Response:
        body = await exchange.read(EmbeddingsBody, lambda body: body, is_quick=True)
        if (width := body.dimensions or self._model.width) > self._model.width:
            raise Refusal(f"dimensions must be at most the model's {self._model.width}.", param="dimensions")

        def item(embedding: _Embedding) -> Json:
            vector = _shortened(embedding.vector, width)
            is_packed = body.encoding_format == "base64"
            written = base64.b64encode(vector.astype("<f4").tobytes()).decode() if is_packed else vector.tolist()
            return marked({"object": "embedding", "embedding": written}, embedding.is_truncated)

        results = await self._results(exchange, self._embedders[body.input_type], body.texts, width)
        return await self._listing(exchange, item, results, width)

    async def _classify(self, exchange: Exchange) -> Response:
        def checked(body: ClassifyBody) -> list[str]:
            for index, text in enumerate(body.texts):  # here, where a fault ends no other request
                self._read(text, None, f"input[{index}]")
            return body.texts

        texts, labels = await exchange.read(ClassifyBody, checked, is_quick=True), len(self._model.labels or ())
        results = await self._results(exchange, self._model.classify, texts, labels)
        return await self._listing(exchange, classified, results, labels)

    def _checked_chat(self, body: ChatBody | ResponsesBody) -> tuple[Chat, int]:
        """And how many answers it asks for."""
        chat = Chat.of(body)
        asked = body.n if isinstance(body, ChatBody) else None
        keys: Json = {"n": self._cfg.n if asked is None else asked}
        keys |= constraint_keys(chat.response_format) | ({"choices": body.choices} if body.choices else {})
        check_label_keys(Generation(**keys), self._model.labels or ())
        if chat.continues or offered_tools(body.tool_choice, chat.tools)[1]:
            raise Refusal("A classifier gives a label. It cannot call a tool or continue a message.")
        if chat.tools:
            notice_once("tools are not used: a classifier reads only the text.")
        if self._read(chat.messages, None, "The prompt") is None:
            raise Refusal("The prompt is empty. Give a user's message to classify.")
        return chat, keys["n"]

    async def _chat(self, kind: type[ChatBody | ResponsesBody], form: type[Reply], exchange: Exchange) -> Response:
        chat, count = await exchange.read(kind, self._checked_chat, is_quick=True)
        numbers = len(self._model.labels or ()) + count * 10 * (1 + (chat.top_log_probs or 0))
        [answer] = await self._results(exchange, self._model.classify, [chat.messages], numbers)
        if answer.is_truncated:
            notice_once(f"A text is longer than the {self._model.max_tokens:,} tokens that are read of each.")
        logprobs = None if chat.top_log_probs is None else _label_logprobs(answer, chat.top_log_probs)
        deltas = [Delta(answer.text, logprobs=logprobs, finish="stop", index=index) for index in range(count)]
        reply, usage = form(chat.body, self._cfg.model, count), Usage(answer.tokens, count)
        exchange.visit.usage, exchange.visit.first_token_at = usage, time.monotonic()
        if not chat.body.stream:
            return json_response(reply.whole(deltas, usage))
        events = [*reply.opening(), *(event for delta in deltas for event in reply.step(delta)), *reply.closing(usage)]
        return Response("".join(events), media_type="text/event-stream")


def _shortened(vector: np.ndarray, width: int) -> np.ndarray:
    """Its first values. A unit vector stays one."""
    first = vector[:width]
    if width < len(vector) and math.isclose(np.linalg.norm(vector), 1, abs_tol=1e-3) and first.any():
        return first / np.linalg.norm(first)
    return first


def _label_logprobs(answer: Classification, alternatives: int) -> list[Json]:
    """The answer counts as one token, and the likeliest labels as its alternatives."""

    def listed(text: str, probability: float) -> Json:
        return entry(text, math.log(probability) if probability else -math.inf)

    likeliest = sorted(answer.probabilities.items(), key=lambda pair: -pair[1])[:alternatives]
    return [listed(answer.text, answer.confidence) | {"top_logprobs": [listed(*pair) for pair in likeliest]}]

"""Any transformers causal LM as one module from packed examples to their summed loss."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowprec.kernels.dispatch import wide
from lowprec.kernels.layers import soft_cap
from lowprec.nn.loss import Head
from lowprec.nn.matrix import Matrix
from lowprec.nn.quantized import QuantizedLayer
from lowprec.notices import notice_once
from lowprec.patching import attention
from lowprec.patching.kinds import is_linear, matrix_of


@dataclass(frozen=True)
class Batch:
    """Examples end to end in one row, with no padding."""

    input_ids: Tensor  # [1, tokens]
    position_ids: Tensor  # [1, tokens], from 0 in each example
    rows: Tensor  # the positions whose next token is trained
    targets: Tensor  # those next tokens

    @classmethod
    def pack(cls, examples: Sequence[tuple[Tensor, Tensor]], device: torch.device) -> "Batch":
        """From (input_ids, labels) pairs. Labels are unshifted, and negative where not trained."""
        following = torch.cat([F.pad(labels[1:], (0, 1), value=-1) for _, labels in examples])
        rows = (following >= 0).nonzero().flatten()
        ids = torch.cat([ids for ids, _ in examples])[None]
        positions = torch.cat([torch.arange(len(ids)) for ids, _ in examples])[None]
        return cls(*(x.to(device) for x in (ids, positions, rows, following[rows])))


class CausalLM(nn.Module):
    """The body, the head and the loss share one `forward`, since DDP and FSDP synchronise only what runs inside it.

    Call `calibrate` once the weights are in place.
    """

    def __init__(self, model: Any, device: torch.device) -> None:
        super().__init__()
        self.model, self.device = model, device
        self.packs = False  # whether several examples can share a row
        self._recomputes = False
        self._shaping: tuple[float, float] | None = None  # the head's scale and cap; None keeps the stock logits
        self._takes_positions = "position_ids" in inspect.signature(model.forward).parameters

    def forward(self, batch: Batch, probe: Callable[[Batch], Tensor] | None = None) -> Tensor:
        """The sum of the trained tokens' losses, in fp32. A `probe` runs instead, here where FSDP has the weights."""
        if probe:
            return probe(batch)
        with self._tied_aliases() as aliases:
            states, output = self._states(batch)
        if self._shaping:
            head = self._head(*self._shaping)
            head = replace(head, matrix=Matrix(aliases[-1])) if aliases else head
            loss = head.loss(states, batch.targets, self._recomputes and self.training)
        else:
            loss = F.cross_entropy(wide(states), batch.targets, reduction="sum")
        balance = getattr(output, "aux_loss", None)  # a mixture of experts whose config asks for it
        if self.training and isinstance(balance, Tensor):
            loss = loss + self.model.config.get_text_config().router_aux_loss_coef * balance * len(batch.rows)
        return loss

    @torch.no_grad()
    def logits(self, batch: Batch, rows: int) -> Iterator[Tensor]:
        """The fp32 logits that predict `batch.targets`, `rows` at a time."""
        states, _ = self._states(batch)
        return map(self._head(*self._shaping).logits if self._shaping else wide, states.split(rows))

    def head_and_states(self, batch: Batch) -> tuple[Head, Tensor]:
        """The head, and what it is given at each trained position."""
        if not self._shaping:
            raise ValueError(f"{type(self.model).__name__}'s output layer cannot be run apart from it")
        return self._head(*self._shaping), self._states(batch)[0]

    def recompute_activations(self) -> None:
        self.model.activation_checkpointing_enable({"use_reentrant": False})
        self._recomputes = True

    def weights_changed(self) -> None:
        for module in self.modules():
            if isinstance(module, QuantizedLayer):
                module.rounded = None

    def _head(self, scale: float, cap: float) -> Head:
        layer = self.model.get_output_embeddings()
        return Head(matrix_of(layer), layer.bias, scale, cap)

    def _run(self, batch: Batch) -> Any:
        # With a cache or a mask, transformers would let the examples of a row attend to each other.
        positions = {"position_ids": batch.position_ids} if self.packs else {}
        return self.model(input_ids=batch.input_ids, use_cache=False, **positions)

    @contextlib.contextmanager
    def _head_replaced(self, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
        attributes = self.model.get_output_embeddings().__dict__
        own = attributes.pop("forward", None)
        attributes["forward"] = forward
        try:
            yield
        finally:
            del attributes["forward"]
            if own:
                attributes["forward"] = own

    @contextlib.contextmanager
    def _tied_aliases(self) -> Iterator[list[Tensor]]:
        """Where the head is tied, collects what the embedding's `TiedLookup` wants it to use for its weight."""
        embedding, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        aliases: list[Tensor] = []
        if self._shaping and head.weight is getattr(embedding, "weight", None):
            embedding.aliases_for_head = aliases
        try:
            yield aliases
        finally:
            embedding.aliases_for_head = None

    def _states(self, batch: Batch) -> tuple[Tensor, Any]:
        """For each trained position the head's input, or with a stock head its logits; and the model's output."""
        if not self._shaping:
            output = self._run(batch)
            return output.logits[0, batch.rows], output
        inputs = []

        def intercept(hidden: Tensor) -> Tensor:
            inputs.append(hidden)
            return hidden.new_zeros(*hidden.shape[:-1], 1)

        with self._head_replaced(intercept):
            output = self._run(batch)
        return inputs.pop()[0].index_select(0, batch.rows), output

    @torch.no_grad()
    def calibrate(self) -> None:
        """Try each shortcut against the stock model, and keep those that give its results."""
        self.eval()
        self._shaping = self._find_shaping()
        name = type(self.model).__name__
        if self._shaping is None:
            notice_once(
                f"{name}'s output layer differs from lowprec's kernel, so it stays stock and computes all logits."
            )
        self.packs = False
        alone = self._probe(1)
        if self.model.config._attn_implementation == attention.NAME:
            self.model.set_attn_implementation("eager")
            if _distance(alone, stock := self._probe(1)) > 0.1:
                notice_once(f"{name}'s attention differs from lowprec's kernel, so it stays stock.")
                alone = stock
            else:
                self.model.set_attn_implementation(attention.NAME)
        if self._takes_positions:
            self.packs = True
            self.packs = not (self._leaks() or _distance(self._probe(2, 1), alone) > 0.1)
        if not self.packs:
            notice_once(f"{name} cannot keep examples apart in one row, so each runs in a pass of its own.")

    def _made_up(self, *seeds: int) -> Batch:
        size = min(self.model.config.get_text_config().vocab_size, 1000)
        examples = [torch.randint(size, (8,), generator=torch.Generator().manual_seed(seed)) for seed in seeds]
        return Batch.pack([(ids, ids) for ids in examples], self.device)

    def _probe(self, *seeds: int) -> Tensor:
        """The states of the last of some made-up examples in one row."""
        return self(self._made_up(*seeds), lambda batch: self._states(batch)[0][-7:].to(torch.float32, copy=True))

    def _leaks(self) -> bool:
        """Whether an example depends on the one before it. A gradient shows that exactly, free of rounding noise."""
        embedded: list[Tensor] = []

        def cut(_: nn.Module, __: Any, rows: Tensor) -> Tensor:
            embedded.append(rows.detach().requires_grad_())
            return embedded[-1].clone()

        with self.model.get_input_embeddings().register_forward_hook(cut), torch.enable_grad():
            (slope,) = torch.autograd.grad(self._probe(2, 1)[:, 0].sum(), embedded[0])
        return bool(slope.flatten(0, -2)[:8].nan_to_num(0).any())

    def _find_shaping(self) -> tuple[float, float] | None:
        """Feed known values out of the head, and read from the model's logits what it does to them."""
        layer = self.model.get_output_embeddings()
        if layer is None or not (isinstance(layer, QuantizedLayer) or is_linear(layer)):
            return None
        magnitudes = 2.0 ** torch.arange(-14, 15, device=self.device)
        known = torch.cat([magnitudes, -magnitudes])
        try:
            with self._head_replaced(lambda hidden: known.repeat(*hidden.shape[:-1], 1)):
                logits = self(self._made_up(1), lambda batch: self._run(batch).logits)[0, -1].float()
        except (RuntimeError, IndexError):  # it needs the whole vocabulary, to reshape or mask it
            return None
        if logits.shape != known.shape:
            return None
        scale = float(logits[0] / known[0])
        for cap in (0.0, float(logits.max())):
            if torch.allclose(logits, soft_cap(known * scale, cap), rtol=1e-5, atol=0):
                return scale, cap
        return None


def _distance(a: Tensor, b: Tensor) -> float:
    """The median row's relative difference, which one token routed to another expert does not move."""
    return float(((a - b).norm(dim=-1) / b.norm(dim=-1)).median())

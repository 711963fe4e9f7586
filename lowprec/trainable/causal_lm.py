"""Any transformers causal LM as one module from packed examples to its predictions of their trained tokens."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowprec.data.examples import Examples
from lowprec.errors import is_out_of_memory
from lowprec.kernels.layers import soft_cap
from lowprec.nn.int8 import Int8
from lowprec.nn.loss import Head, RowChanges, StockHead
from lowprec.nn.matrix import Matrix
from lowprec.nn.quantized import QuantizedLayer
from lowprec.nn.token_rows import TrainedRows
from lowprec.notices import notice_once
from lowprec.patching import attention, recurrent
from lowprec.patching.kinds import is_linear, matrix_of
from lowprec.patching.trial import differ, keep_what_works, made_up_example
from lowprec.precision.kinds import kind_of
from lowprec.trainable.base import Trainable
from lowprec.trainable.predictions import Batch, Predictions

_SAME_ARITHMETIC = 1e-3  # the most by which states differ when only their places in the row do


class _Shaping(NamedTuple):
    """What a model does to its output layer's result: `soft_cap(logits * scale, cap)`."""

    scale: float
    cap: float


class CausalLM(Trainable):
    """A model that predicts each next token."""

    def __init__(self, model: Any, device: torch.device) -> None:
        super().__init__(model, device)
        self._recomputes = False
        self._shaping: _Shaping | None = None  # None keeps the stock logits
        self._takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        self._takes_bounds = recurrent.takes_bounds(model)

    def pack(self, examples: Examples, indices: Sequence[int], share_prefixes: bool = False) -> Batch:
        chosen = (examples[index] for index in indices)
        return Batch.pack([(each.input_ids, each.labels) for each in chosen], self.device, indices, share_prefixes)

    def predict(self, batch: Batch) -> Predictions:
        """The predictions themselves, for a model that is neither replicated nor sharded."""
        head: Head | StockHead
        if self._shaping is None:
            output = self._run(batch)
            head, states = StockHead(), batch.at_targets(output.logits[0])
        else:
            with self._tied_aliases() as aliases:
                output, hidden = self._run_without_head(batch)
            head, states = self._head(self._shaping, aliases), batch.at_targets(hidden[0])
        return Predictions(batch, head, states, self._recomputes and self.training, self._balancing_loss(output))

    def _head(self, shaping: _Shaping, aliases: list[Tensor]) -> Head:
        layer = self.model.get_output_embeddings()
        if not isinstance(layer, TrainedRows):
            return Head(Matrix(aliases[-1], int8=Int8.of(layer)) if aliases else matrix_of(layer), layer.bias, *shaping)
        matrix = matrix_of(layer.base_layer)
        frozen = matrix.lookup(layer.ids, torch.float32)
        return Head(matrix, layer.bias, *shaping, RowChanges(layer.ids, layer.rows.float() - frozen))

    def recompute_activations(self) -> None:
        """In training, compute each block's activations and the logits again for the backward pass."""
        self.model.activation_checkpointing_enable({"use_reentrant": False})
        self._recomputes = True

    def _run(self, batch: Batch) -> Any:
        balances = getattr(self.model.config.get_text_config(), "output_router_logits", False)
        if self.packs and not balances:  # a balancing loss would count the added tokens
            batch = batch.evened()
        # With a cache or a mask, transformers would let the examples of a row attend to each other.
        positions = {"position_ids": batch.position_ids} if self.packs else {}
        bounds = {recurrent.BOUNDS: batch.bounds} if self.packs and self._takes_bounds else {}
        with attention.as_tree(batch.position_ids[0] if batch.branches else None):
            return self.model(input_ids=batch.input_ids, use_cache=False, **positions, **bounds)

    def _run_without_head(self, batch: Batch) -> tuple[Any, Tensor]:
        """The model's output, which has no real logits, and what its output layer was given."""
        inputs = []

        def intercept(hidden: Tensor) -> Tensor:
            inputs.append(hidden)
            return hidden.new_zeros(*hidden.shape[:-1], 1)

        with self._head_replaced(intercept):
            output = self._run(batch)
        return output, inputs.pop()

    def _balancing_loss(self, output: Any) -> Tensor | None:
        balance = getattr(output, "aux_loss", None)  # only a mixture of experts whose config asks for it has one
        if not (self.training and isinstance(balance, Tensor)):
            return None
        return self.model.config.get_text_config().router_aux_loss_coef * balance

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
        if head.weight is getattr(embedding, "weight", None):
            embedding.aliases_for_head = aliases
        try:
            yield aliases
        finally:
            embedding.aliases_for_head = None

    @torch.no_grad()
    def calibrate(self) -> None:
        """Try each shortcut against the stock model, and keep those that give its results."""
        self.eval()
        self._shaping, self.packs, self.shares_prefixes = None, False, False
        name = type(self.model).__name__
        keep_what_works(self.model, lambda: self._trial_states(1))
        self._shaping = self._find_shaping()
        if self._shaping is None:
            notice_once(
                f"{name}'s output layer differs from lowprec's kernel, so it stays stock and computes all logits."
            )
        # A sparse attention's indexer chooses among keys only in a long row, so no short trial shows what it would mix.
        has_indexer = any(type(module).__name__.endswith("Indexer") for module in self.model.modules())
        if has_indexer or not (self._takes_positions and self._keep_packing()):
            notice_once(f"{name} cannot keep examples apart in one row, so each runs in a pass of its own.")
        # A recurrent layer would have to fork its state, and a GPU's fused attention takes no tree.
        has_tree_kernel = (
            kind_of(self.device).tree_attention and self.model.config._attn_implementation == attention.NAME
        )
        self.shares_prefixes = self.packs and has_tree_kernel and not self._takes_bounds and self._follows_branches()

    def _follows_branches(self) -> bool:
        """Whether a branch that is laid out after another has the states that it has straight after their prefix."""
        prefix, *endings = (made_up_example(self.model, seed) for seed in (1, 2, 3))
        one, other = (torch.cat([prefix, ending]) for ending in endings)
        try:
            first, second = (self._states(row, share_prefixes=True) for row in ([one, other], [other, one]))
        except (RuntimeError, ValueError, IndexError, TypeError):  # it treats its mask in a way of its own
            return False
        differences = (first - second.roll(len(one) - 1, 0)).norm(dim=-1) / first.norm(dim=-1)
        return float(differences.max()) <= _SAME_ARITHMETIC

    def _keep_packing(self) -> bool:
        alone = self._trial_states(1)
        self.packs = True
        try:
            self.packs = not (self._leaks() or differ(self._trial_states(2, 1), alone))
        except (RuntimeError, ValueError, IndexError) as error:  # it wants its positions in another form
            if is_out_of_memory(error):
                raise
            self.packs = False
        return self.packs

    def _trial_states(self, *seeds: int) -> Tensor:
        """Run a made-up example for each seed, all in one row, and give the last one's states."""
        examples = [made_up_example(self.model, seed) for seed in seeds]
        return self._states(examples)[1 - len(examples[-1]) :]

    def _states(self, examples: list[Tensor], share_prefixes: bool = False) -> Tensor:
        batch = Batch.pack([(ids, ids) for ids in examples], self.device, None, share_prefixes)
        return self(batch, lambda predictions: predictions.states.to(torch.float32, copy=True))

    def _leaks(self) -> bool:
        """Whether an example depends on the one before it. A gradient shows that exactly, free of rounding noise."""
        embedded: list[Tensor] = []

        def cut(_: nn.Module, __: Any, rows: Tensor) -> Tensor:
            embedded.append(rows.detach().requires_grad_())
            return embedded[-1].clone()

        with self.model.get_input_embeddings().register_forward_hook(cut), torch.enable_grad():
            second_example = self._trial_states(2, 1)
            (slope,) = torch.autograd.grad(second_example[:, 0].sum(), embedded[0])
        by_first_example = slope.flatten(0, -2)[: len(second_example) + 1]  # its last token predicts nothing
        return bool(by_first_example.nan_to_num(0).any())

    def _find_shaping(self) -> _Shaping | None:
        """Feed known values out of the head, and read from the model's logits what it does to them."""
        layer = self.model.get_output_embeddings()
        if layer is None or not (isinstance(layer, QuantizedLayer | TrainedRows) or is_linear(layer)):
            return None
        # No cap bends the smallest, which shows the scale, and any cap flattens the largest, which shows the cap.
        magnitudes = 2.0 ** torch.arange(-14, 15, device=self.device)
        known = torch.cat([magnitudes, -magnitudes])

        def answer(hidden: Tensor) -> Tensor:
            if hidden.ndim != 3 or len(hidden) != 1:
                raise IndexError("The head is not given one row of states")
            return known.repeat(*hidden.shape[:-1], 1)

        try:
            with self._head_replaced(answer):
                logits = self._trial_states(1)[-1]
        except (RuntimeError, IndexError):  # it needs the whole vocabulary, to reshape or mask it
            return None
        if logits.shape != known.shape:
            return None
        scale = float(logits[0] / known[0])
        for cap in (0.0, float(logits.max())):
            if torch.allclose(logits, soft_cap(known * scale, cap), rtol=1e-5, atol=0):
                return _Shaping(scale, cap)
        return None

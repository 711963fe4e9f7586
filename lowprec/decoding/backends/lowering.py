"""Turn a ModelSpec and its tensors into programs for the CPU decoder."""

import torch

from lowprec.architectures.spec import Layer, ModelSpec
from lowprec.decoding.backends.builder import Builder
from lowprec.decoding.backends.parts import PARTS
from lowprec.kernels.cpu.library import Library
from lowprec.kernels.program import Program
from lowprec.models.source import ByRole


class Lowered:
    """`body` leaves each token's state in its columns `hidden`; `head` turns the same columns into its `logits`.

    The caller puts each token's rotary angles in the columns `angles`. A token whose logits are not wanted needs only
    the instructions of `body` before `tail`. A norm or bias is applied if its tensor exists.
    """

    def __init__(self, spec: ModelSpec, weights: ByRole, library: Library, dtype: torch.dtype) -> None:
        code = Builder(spec, weights, library, dtype)
        self.body, self.hidden, self.angles = code.program, code.hidden, code.angles
        embedding = code.pack(code.matrix("token_embd"))
        self.body.lookup(embedding, self.hidden, spec.embedding_scale)
        if code.has("position_embd.weight"):
            self.body.lookup(code.pack(code.matrix("position_embd")), self.hidden, by_position=True, add=True)
        inputs, width = _layer_inputs(code), spec.layer_input_width
        for index, layer in enumerate(spec.layers):
            code.prefix = f"blk.{index}."
            _lower_layer(code, layer, inputs[index * width :][:width])
            if index < spec.remembering_layers:
                self.tail = len(self.body)

        code.prefix, code.program = "", Program(library)
        self.head = code.program
        code.norm("output_norm", self.head.columns(spec.width), self.hidden)
        output = code.pack(code.matrix("output")) if code.has("output.weight") else embedding
        self.logits = self.head.columns(output.rows)
        self.head.project(self.hidden, self.logits, output, scale=spec.logit_scale)
        if code.unused:
            raise ValueError(f"The CPU decoder has no use for the tensor {min(code.unused)}")


def _layer_inputs(code: Builder) -> range:
    """Every layer's own input, side by side: a projection of the embedding plus a second one, over the root of 2."""
    spec, half = code.spec, 2**-0.5
    inputs = code.columns("layer inputs", spec.layer_input_width * len(spec.layers))
    if inputs:
        projection = code.pack(code.matrix("per_layer_model_proj"))
        code.program.project(code.hidden, inputs, projection, scale=spec.width**-0.5)
        code.norm("per_layer_proj_norm", inputs, inputs, half)
        table = code.pack(code.matrix("per_layer_token_embd"))
        code.program.lookup(table, inputs, spec.layer_input_width**0.5 * half, add=True)
    return inputs


def _lower_layer(code: Builder, layer: Layer, own_input: range) -> None:
    for part in (layer.mixer, layer.feed_forward):
        if type(part) not in PARTS:
            raise ValueError(f"The CPU decoder has no layer of the kind {type(part).__name__}")
        PARTS[type(part)](code, part)
    if own_input:
        gate = code.project(["inp_gate"], code.hidden, "gate")
        code.program.multiply(gate, gate, "gelu", own_input)
        code.leave("proj", gate, "post_norm")
    if (scale := code.optional("layer_output_scale.weight")) is not None:
        code.program.multiply(code.hidden, code.hidden, scale=float(scale))

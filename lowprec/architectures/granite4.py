"""The dense models of Granite 4.0: Granite with the gate and the up projection in one matrix.

They share their class in transformers with models that have Mamba layers or experts. Their files are plain Granite's.
"""

from lowprec.architectures.base import Inexpressible, Values
from lowprec.architectures.granite import Granite
from lowprec.architectures.spec import ModelSpec


class Granite4(Granite):
    title, model_type = "Granite 4.0 (dense)", "granitemoehybrid"
    layer_modules = {
        **Granite.layer_modules,
        "shared_mlp.input_linear": "ffn_gate_up",
        "shared_mlp.output_linear": "ffn_down",
    }

    def completed(self, values: Values) -> Values:
        return super().completed(values) | {"intermediate_size": values["shared_intermediate_size"]}

    def spec(self, values: Values) -> ModelSpec:
        if set(values["layer_types"]) - {"attention", "full_attention"}:
            raise Inexpressible("Mamba layers")
        if values["num_local_experts"]:
            raise Inexpressible("experts")
        if values["position_embedding_type"] != "rope":
            raise Inexpressible(f"position_embedding_type={values['position_embedding_type']}")
        return super().spec(values)

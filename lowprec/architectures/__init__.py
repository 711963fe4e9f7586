"""The table of model families, which needs no transformers. docs/architecture.md says how to add one."""

from lowprec.architectures.base import Architecture
from lowprec.architectures.gemma2 import Gemma2
from lowprec.architectures.gemma3 import Gemma3
from lowprec.architectures.gpt2 import Gpt2
from lowprec.architectures.granite import Granite
from lowprec.architectures.llama import Llama
from lowprec.architectures.mistral import Mistral
from lowprec.architectures.phi3 import Phi3
from lowprec.architectures.qwen2 import Qwen2
from lowprec.architectures.qwen3 import Qwen3
from lowprec.architectures.smollm3 import SmolLM3

# A GGUF file is of the first family that claims it.
ARCHITECTURES: dict[str, Architecture] = {
    family.model_type: family
    for family in (
        Llama(),
        Mistral(),
        Qwen2(),
        Qwen3(),
        Gemma2(),
        Gemma3(),
        Phi3(),
        Gpt2(),
        Granite(),
        SmolLM3(),
    )
}
SUPPORTED = ", ".join(family.title for family in ARCHITECTURES.values())

"""The table of model families, which needs no transformers. docs/architecture.md says how to add one."""

from lowprec.architectures.base import Architecture
from lowprec.architectures.gemma2 import Gemma2
from lowprec.architectures.gemma3 import Gemma3
from lowprec.architectures.gemma4 import Gemma4, Gemma4Unified
from lowprec.architectures.gpt2 import Gpt2
from lowprec.architectures.granite import Granite
from lowprec.architectures.granite4 import Granite4
from lowprec.architectures.lfm2 import Lfm2
from lowprec.architectures.lfm2_moe import Lfm2Moe
from lowprec.architectures.llama import Llama
from lowprec.architectures.ministral3 import Ministral3
from lowprec.architectures.mistral import Mistral
from lowprec.architectures.phi3 import Phi3
from lowprec.architectures.qwen2 import Qwen2
from lowprec.architectures.qwen3 import Qwen3
from lowprec.architectures.qwen3_5 import Qwen35
from lowprec.architectures.qwen3_5_moe import Qwen35Moe
from lowprec.architectures.qwen3_moe import Qwen3Moe
from lowprec.architectures.smollm3 import SmolLM3

# A GGUF file is of the first family that claims it.
ARCHITECTURES: dict[str, Architecture] = {
    family.model_type: family
    for family in (
        Llama(),
        Mistral(),
        Ministral3(),
        Qwen2(),
        Qwen3(),
        Qwen3Moe(),
        Qwen35(),
        Qwen35Moe(),
        Gemma2(),
        Gemma3(),
        Gemma4(),
        Gemma4Unified(),
        Phi3(),
        Gpt2(),
        Granite(),
        Granite4(),
        SmolLM3(),
        Lfm2(),
        Lfm2Moe(),
    )
}
SUPPORTED = ", ".join(dict.fromkeys(family.title for family in ARCHITECTURES.values()))

"""The terms of the memory estimates, against what transformers really holds."""

import torch
import transformers

from lowprec.models.memory import ModelSize


def test_each_layer_has_its_own_head_width():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 50, "vocab_size_per_layer_input": 50}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "global_head_dim": 24}
    config = transformers.Gemma4TextConfig(num_hidden_layers=6, hidden_size_per_layer_input=8, **sizes, **heads)
    cache = transformers.Gemma4ForCausalLM(config)(torch.tensor([[3]]), use_cache=True).cache
    held = [layer.keys.numel() for layer in cache.layers]
    assert [layer.keys for layer in ModelSize(config).layers] == held and len(set(held)) == 2

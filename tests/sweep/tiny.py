"""A tiny random model of any type that transformers has, saved as its hub checkpoints are."""

import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

from lowprec import testing
from tests import tiny_models

WIDTH, HEADS, HEAD, LAYERS, VOCABULARY = 64, 4, 16, 4, 448
_MOST_PARAMETERS = 150_000_000  # some towers have sizes of their own
_WRAPPER_TABLES = ("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ")
_LAYERS = "num_hidden_layers|n_layers?|num_layers|decoder_layers|num_blocks"
# The first pattern that matches a setting's whole name gives its value. A setting that is None or 0 stays so.
_SIZES = {
    _LAYERS: LAYERS,
    "depth|num_encoder_layers": 1,
    "encoder_layers": LAYERS,
    "vocab_size|vocab_size_per_layer_input|unpadded_vocab_size|text_vocab_size|output_vocab_size": VOCABULARY,
    "hidden_size|n_embd|d_model|embed_dim|emb_dim|embedding_size|word_embed_proj_dim|lru_width|embedding_dim": WIDTH,
    "out_hidden_size|projection_dim|output_dim|attention_hidden_size": WIDTH,
    "codebook_dim|(in|out)put_embedding_size|dim|hidden_dim|base_channels": WIDTH,
    "(text|audio)_hidden_size|adapter_(in|out)(_dim|put_size)": WIDTH,
    ".*intermediate_size.*|.*ffn_dim|.*ffn_hidden_size|n_inner|dff|d_inner|mlp_dim|dim_ff|.*_ff_dim": 96,
    "(swa_|global_)?num_(global_)?key_value_heads|num_kv_heads|kv_n_heads|linear_num_key_heads": 2,
    "(swa_)?num_attention_heads|n_heads?|num_heads|.*coder_attention_heads|linear_num_(value_)?heads": HEADS,
    "global_head_dim|index_head_dim|qk_head_dim": 2 * HEAD,
    "rotary_dim": HEAD // 2,
    "mamba_(n|num)_heads": 2 * WIDTH // HEAD,
    ".*head_dim|kv_channels|d_head|dim_head|mamba_d_head": HEAD,
    ".*lora_rank|hidden_size_per_layer_input|laurel_rank|adapter_rank": 32,
    "num_experts_per_tok(en)?|top_k_experts|moe_top_?k|moe_k|num_selected_experts": 2,
    "(moe_)?num_(local_|routed_)?experts|n_routed_experts|zero_expert_num": 4,
    "n_groups?|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers|num_expert_groups?": 1,
    "mamba_d_state|state_size|ssm_state_size|(mamba_|attention_)?chunk_size|index_n_heads": 8,
    "mamba_d_ssm": 2 * WIDTH,
    "(.*_)?sliding_window(_size)?|window_size|attention_window_size": 16,
    "max_position_embeddings|n_positions|max_seq_len": 256,
    "num_kv_shared_layers": 2,
    "encoder_hash_byte_group_vocab": VOCABULARY,
    ".*drop(out)?(_prob|_rate)?|.*jitter.*": 0.0,
    "initializer_range|init_std": 0.1,
    "bos_token_id|pad_token_id|eos_token_id|decoder_start_token_id": 1,
    ".*_token_(id|index)": VOCABULARY - 1,
}
# Settings that some configs leave at None although their model needs them.
_NEEDED = "head_dim|num_key_value_heads|num_experts(_per_tok)?|n_routed_experts|top_k_experts|moe_intermediate_size"
# Set wherever a config has them, since their defaults would hide a wrapper that treats its logits in another way.
_ALWAYS = {"logit_scale": 0.5, "logits_scaling": 2.0, "final_logit_softcapping": 3.0, "is_decoder": True}
# What a type needs beyond that, by the type of the config that has the setting.
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [3, 3, 2]}}
_IMAGE_TOKENS = {"<image>": VOCABULARY - 1, "<|extra_200|>": VOCABULARY - 3, "<|visual token 000000|>": VOCABULARY - 2}
_MLP_KINDS = {"mlp_layer_types": ["dense", "sparse"] * 2}
_SPECIAL = {
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text", "paddleocr_vl_text"), _MROPE),
    **dict.fromkeys(("glm4v_text", "glm_ocr_text", "cosmos3_edge_text", "ernie4_5_vl_moe_text"), _MROPE),
    **dict.fromkeys(("hy_v4_vl_text", "hunyuan_vl_text"), _MROPE),
    "glm4v_moe_text": {"rope_parameters": _MROPE["rope_parameters"] | {"mrope_section": [2, 1, 1]}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE["rope_parameters"]}},
    "bamba": {"attn_layer_indices": [1, 3]},
    "chameleon": {"vocabulary_map": _IMAGE_TOKENS},
    "emu3": {"vocabulary_map": _IMAGE_TOKENS},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 500.0, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": _MLP_KINDS,
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1, "layer_types": None},
    "fun_asr_nano_adaptor": {"intermediate_size": WIDTH // 4},
    "dots1": {"n_shared_experts": 1},
    "gemma4_text": {"num_kv_shared_layers": 2, "enable_moe_block": True},
    "granite4_vision": {"deepstack_layer_map": [], "downsample_rate": "1/2"},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "hrm_text": {"num_layers_per_stack": None, "num_hidden_layers": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None, "index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 2 * WIDTH // HEAD},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": HEAD, "indexer_budget": 8}
    | {"indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "local_attn_chunk_length": 64},
    "step3p5": {"sliding_window": 16},
    "unlimited_ocr_text": {"num_key_value_heads": HEADS},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": 2 * HEAD},
    "zamba2": {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": 2 * HEAD, "mamba_headdim": HEAD},
    "zaya": {"num_experts_per_tok": 1},
}


def model_types() -> dict[str, str]:
    """Every causal LM, and every model with a language model inside, each with its class's name."""
    found = {}
    for table in _WRAPPER_TABLES:
        names = getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES")
        found |= {kind: name for kind, name in names.items() if transformers.CONFIG_MAPPING[kind].sub_configs}
    return dict(sorted((dict(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) | found).items()))


def stock_class(kind):
    return getattr(transformers, model_types()[kind])


def _some_layers(values: list) -> list:
    """One for each tiny layer, with every kind among them, and each kind twice if there are two."""
    kinds = [value for index, value in enumerate(values) if value not in values[:index]]
    return (kinds * LAYERS)[:LAYERS]


def _shrunk(values: dict) -> dict:
    layers = next((value for key, value in values.items() if re.fullmatch(_LAYERS, str(key))), None)
    small = {}
    for key, value in values.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, str(key))), None)
        if key in ("per_layer_config", "transformers_version"):
            continue
        if key == "vision_feature_layer" and isinstance(value, list):
            value = [0] * len(value)
        elif isinstance(value, dict):
            value = _shrunk(value)
        elif isinstance(value, list | tuple) and len(value) == layers:
            value = _some_layers([size] * layers if size else list(value))
        elif value is None and re.fullmatch(_NEEDED, str(key)):
            value = size
        elif size is not None and value and not isinstance(value, bool | str):
            value = [size] * len(value) if isinstance(value, list | tuple) else size
        small[key] = value
    if "kv_lora_rank" in small and "num_key_value_heads" in small:  # latent attention has keys for every head
        small["num_key_value_heads"] = HEADS
    small |= {key: value for key, value in _ALWAYS.items() if key in small}
    return small | _SPECIAL.get(values.get("model_type"), {})


def tiny_config(kind):
    config_class = transformers.CONFIG_MAPPING[kind]
    return config_class.from_dict(_shrunk(config_class().to_dict()))


def build(kind, folder) -> Path:
    """No norm, gate or bias is left constant, since that would hide one that is misread."""
    config = tiny_config(kind)
    with torch.device("meta"):
        count = stock_class(kind)._from_config(tiny_config(kind)).num_parameters()
    assert count < _MOST_PARAMETERS, f"{count:,} parameters are not tiny"
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = stock_class(kind)._from_config(config, dtype=torch.float32)
        for parameter in model.parameters():
            if parameter.is_floating_point() and (parameter.ndim < 2 or parameter.std() == 0):
                parameter.add_(0.1 * torch.randn_like(parameter))
    return testing._save(model, tiny_models.tokenizer_for("qwen2"), folder)

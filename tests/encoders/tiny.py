"""A tiny random model of each encoder family, and transformers' own padded forward pass."""

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 96}
SETTINGS = {
    "distilbert": {"dim": 64, "n_heads": 4, "n_layers": 2, "hidden_dim": 96},
    "roberta": SIZES | {"type_vocab_size": 1, "pad_token_id": 1},
    "xlm-roberta": SIZES | {"type_vocab_size": 1, "pad_token_id": 1},
    "modernbert": SIZES
    | {"num_hidden_layers": 3, "local_attention": 8, "global_attn_every_n_layers": 2, "mlp_dropout": 0.1}
    | {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")},
}


def tiny_encoder(family, vocabulary=300, **settings):
    settings = {"vocab_size": vocabulary, "max_position_embeddings": 200} | SETTINGS.get(family, SIZES) | settings
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **settings)).eval()
    for name, parameter in model.named_parameters():  # the stock start has unit gains, no biases and flat attention
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data.normal_(1 if is_gain else 0, 1 if "relative" in name else 0.15)
    return model


def random_texts(lengths=(7, 1, 150, 12), vocabulary=300):
    generator = torch.Generator().manual_seed(sum(lengths))
    return [torch.randint(2, vocabulary, (length,), generator=generator).tolist() for length in lengths]


def stock_states(model, texts, types=None):
    """Each text's [tokens, width]."""

    def padded(rows, value=0):
        return pad_sequence([torch.tensor(row) for row in rows], True, value)

    inputs = {"input_ids": padded(texts, model.config.pad_token_id)}
    inputs["attention_mask"] = padded([[1] * len(text) for text in texts])
    if types is not None:
        inputs["token_type_ids"] = padded(types)
    return [states[: len(text)] for states, text in zip(model(**inputs).last_hidden_state, texts, strict=True)]


def stock_means(model, texts, types=None):
    return torch.stack([states.mean(0) for states in stock_states(model, texts, types)])

"""Matrices that a file may hold either as one tensor or as two, the first above the second."""

_HALVES = {
    "ffn_gate_up": ("ffn_gate", "ffn_up"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


def halves_of(key: str) -> list[str]:
    """The two tensors that `key` joins, or nothing."""
    return [
        key.replace(f".{whole}.", f".{half}.")
        for whole, both in _HALVES.items()
        if f".{whole}." in key
        for half in both
    ]


def whole_of(key: str) -> str | None:
    """The tensor of which `key` may be one half."""
    joins = ((half, whole) for whole, both in _HALVES.items() for half in both)
    return next((key.replace(f".{half}.", f".{whole}.") for half, whole in joins if f".{half}." in key), None)

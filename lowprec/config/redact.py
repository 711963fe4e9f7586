"""Keep Hugging Face tokens out of messages and saved files."""

import os
import re

_TOKEN = re.compile(r"hf_(?:oauth_[\w.-]+|[A-Za-z0-9]{30,})")


def redact(text: str, *secrets: str | None) -> str:
    """`text` without anything shaped like a hub token, the environment's token, or one of `secrets`."""
    for secret in (*secrets, os.environ.get("HF_TOKEN"), os.environ.get("HUGGING_FACE_HUB_TOKEN")):
        if secret and len(secret) >= 8:  # a placeholder such as "x" would mangle every word
            text = text.replace(secret, "REDACTED")
    return _TOKEN.sub("REDACTED", text)

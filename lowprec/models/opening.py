"""Find the model that a name stands for, and read all of it but the weights."""

import functools
import os
from typing import Any, Literal, overload

from lowprec.models.encoder_source import EncoderGguf, open_gguf
from lowprec.models.gguf_source import GgufSource
from lowprec.models.locating import locate, may_name_a_gguf
from lowprec.models.reading import reading
from lowprec.models.source import ModelSource, Source


@overload
def open_model(name: Any, adapter: Any = None, trust_remote_code: bool = False) -> ModelSource: ...
@overload
def open_model(
    name: Any, adapter: Any = None, trust_remote_code: bool = False, *, for_decoding: Literal[True]
) -> Source: ...
def open_model(
    name: Any, adapter: Any = None, trust_remote_code: bool = False, *, for_decoding: bool = False
) -> Source:
    """Open a hub name, model folder, adapter folder, checkpoint, earlier `output_dir` or GGUF file.

    With `for_decoding`, a GGUF opens seconds sooner, and has only what generating needs. An encoder's GGUF is
    always opened so, since it can only be run.
    """
    name = os.fspath(name)
    open_whole = functools.partial(_open_with_transformers, name, adapter, trust_remote_code)
    if (
        for_decoding
        and not adapter
        and may_name_a_gguf(name)
        and (path := locate(name, trust_remote_code)[0]).is_file()
    ):
        with reading(path):
            if isinstance(file := open_gguf(name, path), EncoderGguf):
                return file
            keys = file.match_own()
            if keys and not any(map(file.is_expanded, keys)):
                file.notice_unused()
                return GgufSource(name, file, keys, lambda: open_whole().whole)
    return open_whole()  # which also says what is wrong or slow about a file


def _open_with_transformers(name: str, adapter: Any, trust_remote_code: bool) -> Source:
    from lowprec.models.stock import open_stock_model  # only now, since transformers takes seconds to import

    return open_stock_model(name, adapter, trust_remote_code)

"""A folder's stored tensors against the model that its config describes. Each is used, kept aside, or refused."""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lowprec.errors import ConfigError, OpenAgain, require_finite
from lowprec.models.folder import QUANTIZED_ELSEWHERE
from lowprec.models.placement import Place, place
from lowprec.models.reading import reading
from lowprec.models.skeleton import Layout
from lowprec.models.stored import StoredWeights
from lowprec.models.weight_files import WeightFiles
from lowprec.models.wrapper import Wrapper
from lowprec.notices import notice

# Masks and frequencies that old checkpoints stored, and that a model computes from its config.
_DERIVED = re.compile(r"(inv_freq|position_ids|causal_mask|masked_bias|\.(attn|attention)\.bias)$")
_PRETRAINING_HEADS = re.compile(r"(^|\.)pooler\.|^cls\.|^vocab_")  # which come with every BERT, and embed nothing
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class SeparateHead(ConfigError):
    """The config ties the output layer to the embedding, and the files hold one that differs."""


@dataclasses.dataclass
class Account:
    places: dict[str, Place]  # by the layout's names
    spare: list[str]  # stored keys that are no part of the language model, such as a vision tower's
    wrapper_rules: list[Any] | None  # by which a wrapper was stored; None if the files hold a language model alone


class FolderWeights(StoredWeights):
    """Files that are already here are checked at once; the hub's when they are first needed.

    `skeleton` is the language model that `layout` describes.
    """

    def __init__(self, files: WeightFiles, skeleton: Any, layout: Layout, wrapper: Wrapper | None) -> None:
        self._files, self._skeleton, self._layout, self._wrapper = files, skeleton, layout, wrapper
        self._spare_is_named = False
        if not files.need_download:
            self.account  # noqa: B018

    @property
    def folder(self) -> Path:
        return self._files.folder

    def files(self) -> list[Path]:
        try:
            self.account  # noqa: B018
        except SeparateHead as error:  # which opening the model would have seen, had its weights been here
            raise OpenAgain(f"{self._files.name} is downloaded, and differs from its config. Open it again.") from error
        return self._files.paths()

    @functools.cached_property
    def account(self) -> Account:
        stored = self._files.outline()
        with reading(f"the weights of {self._files.name}"):
            found, strays, wrapper_rules = self._placed(stored)
        for key, name in strays.items():
            self._check_stray(key, name)
        places = {name: self._one_place(name, found, stored) for name in self._layout.shapes}
        used = {key for each in found.values() for key in each.keys}
        return Account(places, [key for key in stored if key not in used and not _DERIVED.search(key)], wrapper_rules)

    def _placed(self, stored: dict[str, Tensor]) -> tuple[dict[str, Place], dict[str, str], list[Any] | None]:
        """The places by the language model's names, the keys that have none, and the wrapper's rules."""
        own_names = self._skeleton.state_dict().keys()
        if wrapper := self._wrapper:
            whole = place(wrapper.model, stored)
            found = {wrapper.text_names[name]: at for name, at in whole.places.items() if name in wrapper.text_names}
            if 2 * len(found) > len(self._layout.shapes):  # a few names, such as the head's, are the same either way
                strays = {key: wrapper.inner_name(name) for key, name in whole.strays.items()}
                return found, strays, whole.rules
        # The first release saved a wrapper's config over the language model's own names.
        alone = place(self._skeleton, stored)
        for key in list(alone.strays):  # a language model's config over a wrapper's names
            if (name := re.sub(r"^(model\.)?language_model\.", r"\1", key)) in own_names - alone.places.keys():
                alone.places[name] = Place((key,), tuple(stored[key].shape))
                del alone.strays[key]
        return alone.places, alone.strays, None

    def _one_place(self, name: str, found: dict[str, Place], stored: dict[str, Tensor]) -> Place:
        """A tied tensor may be stored under any or all of its names."""
        places = {alias: found[alias] for alias in self._layout.aliases[name] if alias in found}
        if not places:
            raise self._mismatch(name, "is missing")
        for alias, each in places.items():
            if name in self._parameters and not stored[each.keys[0]].is_floating_point() and not each.conversion:
                raise ConfigError(f"{self._files.name} {QUANTIZED_ELSEWHERE} ({each.keys[0]} is not in floats.)")
            if each.shape != self._layout.shapes[name]:
                raise self._mismatch(alias, f"is {each.shape}, not {self._layout.shapes[name]}")
        first, *others = places.values()
        if any(not self._files.same(first.keys[0], other.keys[0]) for other in others):
            raise SeparateHead(
                f"{self._files.name} stores different values for {' and '.join(places)}, which its config ties. "
                "Set tie_word_embeddings to false in its config.json."
            )
        return first

    @functools.cached_property
    def _parameters(self) -> set[str]:
        return {name for name, parameter in self._skeleton.named_parameters() if parameter.is_floating_point()}

    def _check_stray(self, key: str, name: str) -> None:
        """Refuse a tensor that shows the config to describe only part of the stored language model."""
        model = self._skeleton
        expected = [*(model._keys_to_ignore_on_load_unexpected or ()), _DERIVED]
        if any(re.search(pattern, each) for pattern in expected for each in (key, name)):
            return
        layer, _, attribute = name.rpartition(".")
        if isinstance(self._modules.get(layer), nn.Linear | nn.Embedding):
            if re.search("scale|zero|qweight", attribute):
                raise ConfigError(f"{self._files.name} {QUANTIZED_ELSEWHERE} (It has {key}.)")
            raise self._mismatch(key, "is stored, and the config has no place for it")
        for numbered in (name, f"{model.base_model_prefix}.{name}"):
            if _NUMBER.sub("N", numbered) in self._numbered_names and self._is_beyond_the_last(numbered):
                raise self._mismatch(key, "is stored, and the config has fewer layers or experts")

    @functools.cached_property
    def _modules(self) -> dict[str, nn.Module]:
        return dict(self._skeleton.named_modules())

    @functools.cached_property
    def _numbered_names(self) -> set[str]:
        return {_NUMBER.sub("N", name) for name in self._layout.shapes}

    def _is_beyond_the_last(self, name: str) -> bool:
        config = self._skeleton.config
        # Layers that guess further tokens are stored after the last, and transformers never runs them.
        guessing = getattr(config, "num_nextn_predict_layers", None) or getattr(config, "num_mtp_layers", None) or 0
        for number in _NUMBER.finditer(name):
            stack = self._modules.get(name[: number.start() - 1])
            if isinstance(stack, nn.ModuleList) and int(number[0]) >= len(stack) + guessing:
                return True
        return False

    def _mismatch(self, name: str, problem: str) -> ConfigError:
        return ConfigError(
            f"The weights of {self._files.name} do not fit its config.json: {name} {problem}. "
            "Use the config that was saved with them."
        )

    def reader(self, blocks: bool) -> Callable[[str], Tensor]:
        """A function from a tensor's name to its stored value."""
        self.files()
        places, read_stored = self.account.places, self._files.reader()
        spare = [key for key in self.account.spare if not _PRETRAINING_HEADS.search(key)]
        if spare and not self._spare_is_named:
            self._spare_is_named = True
            notice(
                f"These weights of {self._files.name} are no part of its language model: {_parts(spare)}. "
                "A fine-tune keeps them unchanged, and a GGUF leaves them out."
            )
        return lambda name: require_finite(self._files.name, name, places[name].read(read_stored))

    @property
    def wrapper_rules(self) -> list[Any] | None:
        return self.account.wrapper_rules

    def spare_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """What is no part of the language model, exactly as stored."""
        read = self._files.reader()
        return ((key, read(key)) for key in self.account.spare)


def _parts(keys: list[str]) -> str:
    """As in "vision_tower (437 tensors), mtp (15 tensors)"."""
    counts = collections.Counter(re.sub(r"^((model\.|language_model\.)*[^.]+(\.\d+)?).*", r"\1", key) for key in keys)
    return ", ".join(f"{part} ({count} {'tensor' if count == 1 else 'tensors'})" for part, count in counts.items())

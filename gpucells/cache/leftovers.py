"""What earlier calls have left in a library's objects, on which no later result depends."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections import OrderedDict
from collections.abc import Callable
from types import FunctionType
from typing import Any

from gpucells.analysis.rules import BACKEND_TOKENIZER
from gpucells.model.objects import Inspector
from gpucells.serialize.fingerprint import Fingerprint, digest

Attributes = dict[str, Any]
# Code that names one of these can see what is left out.
REVEALING = BACKEND_TOKENIZER | {"_fingerprint"}
_MAPPED_ROWS = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")
_VOCABULARY = re.compile(r"vocab|merges|ranks|ids_to_tokens|^(en|de)coder$")
_CAPTURING = "transformers.utils.output_capturing"
# The layers around a sentence model's network. None of them does anything else in training mode.
_WRAPPERS = "SentenceTransformer CrossEncoder Transformer Pooling Normalize Dense".split()
_THEIR_PARTS = frozenset({"Linear", "Tanh", "Identity", "Sigmoid"})


def is_mapped_rows(path: str) -> bool:
    """Whether `Dataset.map` wrote this beside the file of a data set, to find it again by itself."""
    return bool(_MAPPED_ROWS.fullmatch(os.path.basename(path)))


def _without(attributes: Attributes, *names: str) -> Attributes:
    return {name: value for name, value in attributes.items() if name not in names}


def _of_tokenizer(attributes: Attributes) -> Attributes:
    """Every call sets the backend's padding and truncation anew. Used by itself, a backend keeps them."""
    kept = _words_digested(_without(attributes, "deprecation_warnings", "cache"))
    backend: Any = kept.get("_tokenizer")
    if hasattr(backend, "no_truncation"):
        try:
            kept["_tokenizer"] = digest(_without(json.loads(backend.to_str()), "padding", "truncation"))
        except Exception:  # it has a part that is written in Python, and fails to pickle with a reason
            return attributes
    return kept


def _words_digested(attributes: Attributes) -> Attributes:
    """Or a word of the vocabulary, such as "data", would be taken for the name of a folder."""
    found = {}
    for name, value in attributes.items():
        found[name] = _words_digested(value) if name == "init_kwargs" else value
        if _VOCABULARY.search(name) and isinstance(value, dict | list):
            with contextlib.suppress(TypeError):
                found[name] = digest(list(value.items()) if isinstance(value, dict) else value)
    return found


def _of_data_set(attributes: Attributes) -> Attributes:
    """That is a hash of how it was made, or a random one. What counts is what it holds."""
    return _without(attributes, "_fingerprint")


def _of_model(attributes: Attributes) -> Attributes:
    """Its first call that asks for hidden states leaves hooks, which do nothing in other calls."""
    return _without(attributes, "_output_capturing_hooks_installed")


def _is_capturing(hook: object) -> bool:
    return type(hook) is FunctionType and hook.__module__ == _CAPTURING


def _of_generation_config(attributes: Attributes) -> Attributes:
    """That is the hash of a string, which differs in every process. Only saving looks at it."""
    return _without(attributes, "_original_object_hash")


def _of_wrapper(attributes: Attributes) -> Attributes:
    """It is loaded in training mode, which `encode` leaves. The mode of its network does count."""
    return _without(attributes, "training")


_BY_CLASS: dict[tuple[str, str], Callable[[Attributes], Attributes]] = {
    ("transformers", "PreTrainedTokenizerBase"): _of_tokenizer,
    ("transformers", "PreTrainedModel"): _of_model,
    ("transformers", "GenerationConfig"): _of_generation_config,
    ("datasets", "Dataset"): _of_data_set,
    **{("sentence_transformers", name): _of_wrapper for name in _WRAPPERS},
}


class WithoutLeftovers(Fingerprint):
    def __init__(self, namespace: dict[str, Any], inspector: Inspector) -> None:
        super().__init__(namespace, inspector)
        self.has_left_out = False
        self._wrapped: set[int] = set()  # the ids of the wrappers' own layers

    def reducer_override(self, thing: Any) -> Any:
        cls = type(thing)
        if cls is OrderedDict and any(map(_is_capturing, thing.values())):
            self.has_left_out = True
            return OrderedDict(each for each in thing.items() if not _is_capturing(each[1])).__reduce__()
        keep = _of_wrapper if id(thing) in self._wrapped else _keeper(cls)
        if keep is None:
            return super().reducer_override(thing)
        self.last, self.has_left_out = cls, True
        if keep is _of_wrapper:
            self._wrapped.update(id(each) for each in thing.children() if type(each).__name__ in _THEIR_PARTS)
        return object.__new__, (cls,), keep(dict(vars(thing)))


def _keeper(cls: type) -> Callable[[Attributes], Attributes] | None:
    keys = ((str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__)
    return next(filter(None, map(_BY_CLASS.get, keys)), None)

"""The names that store format 1 has for our modules, in its pickles and in the digests that name entries."""

# These are hashed as part of a pickle, whose frames record lengths, so each pair must be equally long.
_IN_DIGESTS = {
    "gpucells.adapters.absent": "gpucells.tensors.proxies",
    "gpucells.adapters.layouts": "gpucells.serialize.layout",
    "gpucells.backends.pickling": "gpucells.serialize.pickler",
}
_PRESENT = _IN_DIGESTS | {"gpucells.backends.archive": "gpucells.serialize.archive"}


def present_name(module: str) -> str:
    return _PRESENT.get(module, module)


def with_stored_names(pickled: bytes) -> bytes:
    """So that an input has the digest that it had when its entry was stored."""
    for stored, present in _IN_DIGESTS.items():
        pickled = pickled.replace(present.encode(), stored.encode())
    return pickled

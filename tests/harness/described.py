"""Check a description against the library: call what it covers, and compare what happened with what it says.

    trial = Trial(tmp_path, {"numbers": lambda: [3, 1, 2]})
    trial.functions("heapq", samples=["numbers()", "numbers(), 4"])
    trial.methods("numbers()", samples=["", "0, 4"])
    assert not trial.faults and len(trial.exercised) > 10

A sample is the text of an argument list, and a receiver that of an expression. Both are evaluated anew for
each call. A call that raises proves nothing and is passed over. What is described as `alone`, `thread` or
`runs` is never called; leave out with `skip` whatever else should not be.
"""

import collections
import contextlib
import fnmatch
import functools
import gc
import io
import os
import pickle
import pkgutil
import random
import sys
import types
import warnings
from pathlib import Path

from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.catalog import catalog
from gpucells.analysis.libraries.descriptions import ALL, SELF, Parameter
from gpucells.model.objects import Kind

_NO_RECEIVER, _RAISED = object(), object()
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.CodeType)
_PLAIN = (type(None), int, float, complex, str, bytes, range, slice, os.PathLike, BaseException)
_MUTABLE = (list, dict, set, bytearray, collections.deque)
_UNRELATED = ("", "new", "number", "text", "path", "joined", "copy")
_REFUSED = ("socket.connect", "socket.bind", "socket.getaddrinfo", "subprocess.Popen", "os.system", "os.fork")
_watching = []  # during a call, the list of the files that it has opened


def misspelt(package, elsewhere=""):
    """The names in a description that the library lacks. `elsewhere` matches those of other versions."""
    description, lacking = catalog.description(package), []
    for owner, members in description.owners.items():
        if (holder := _imported(owner)) is names.MISSING:
            lacking.append(owner)
            continue
        holders = [holder, *(_subclasses(holder) if isinstance(holder, type) else ())]
        present = {name for each in holders for name in dir(each)}
        lacking += [f"{owner}.{n}" for n in members.named if n not in present and not hasattr(holder, n)]
        lacking += [f"{owner}.{text}" for text, _ in members.patterns if not fnmatch.filter(present, text)]
    given = {call.gives for members in description.owners.values() for call in _entries(members)}
    wanted = [name for name in (*description.types, *given) if "." in name and ALL not in name]
    lacking += [name for name in wanted if _imported(name) is names.MISSING]
    if lacking:  # only now has everything been imported
        classes = {names.qualified(cls) for cls in _subclasses(object)}
        lacking = [name for name in lacking if name not in classes]
    return sorted({name for name in lacking if not _matches(name, elsewhere)})


class Trial:
    """`folder` holds the files that samples name. Objects of `immutable` types may be shared freely."""

    def __init__(self, folder, namespace, immutable=()):
        self.folder, self.immutable = Path(folder).resolve(), tuple(immutable)
        self.namespace = {**namespace, "_arguments": lambda *args, **kwargs: (args, kwargs)}
        self.exercised = set()
        self._faults = {}
        self._files = self._contents()
        _install_hook()

    @property
    def faults(self):
        return [f"{call} {fault}" for (_, fault), call in self._faults.items()]

    def functions(self, owners, samples, only="*", skip=""):
        """Try the described functions and constructors of these modules. `only` and `skip` are patterns."""
        for owner in owners.split():
            holder = pkgutil.resolve_name(owner)
            for name in _chosen(holder, only, skip):
                callee = catalog.function(f"{owner}.{name}")
                if names.described_in(callee.name) != names.described_in(owner):
                    continue  # the module has only imported it
                if _may_call(callee) and callable(function := getattr(holder, name, None)):
                    self._try(callee, f"{owner}.{name}", samples, function=function)

    def methods(self, receiver, samples, only="*", skip=""):
        """Try the described methods of the object that an expression makes. Special ones need `only`."""
        with self._in_folder():
            cls = type(eval(_compiled(receiver), self.namespace))
        for name in _chosen(cls, only, skip):
            callee = catalog.method(cls, name)
            if _may_call(callee) and callable(getattr(cls, name, None)):
                self._try(callee, f"{receiver}.{name}", samples, receiver=receiver, method=name)

    @contextlib.contextmanager
    def _in_folder(self):
        with (
            contextlib.chdir(self.folder),
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield

    def _try(self, callee, label, samples, function=None, receiver=None, method=None):
        def prepared(sample):
            args, kwargs = eval(_compiled(f"_arguments({sample})"), self.namespace)
            this = eval(_compiled(receiver), self.namespace) if receiver else _NO_RECEIVER
            return getattr(this, method) if receiver else function, _Given(callee, this, args, kwargs)

        with self._in_folder():
            for sample in samples:
                # Most samples do not fit, and finding that out is cheaper than watching.
                if _outcome(*prepared(sample), opened=[]) is not _RAISED:
                    self._restore_files()
                    for fault in self._watch(*prepared(sample)):
                        self._faults.setdefault((callee.name, fault), f"{label}({sample})")
            self._restore_files()

    def _watch(self, function, given):
        before, generators, opened = list(map(_state, given.all)), _generators(), []
        if (result := _outcome(function, given, opened)) is _RAISED:
            return
        self.exercised.add(given.callee.name)
        for name, state in _generators().items():
            if state != generators.get(name, state) and name not in given.generators():
                yield f"draws from {name}"
        for thing, state in zip(given.all, before, strict=True):
            may_change = _among(thing, given.changed()) or (_is_stateful(thing) and not given.only_looks())
            if _state(thing) != state and not may_change:
                yield f"changes {given.describe(thing)}"
        made = self._reach(result)
        for thing in given.all:
            if not _among(thing, given.sources()) and _overlap(made, self._reach(thing)):
                yield f"returns something that shares {given.describe(thing)}"
        yield from self._watch_files(given, opened)

    def _watch_files(self, given, opened):
        after = self._contents()
        touched = {path for path in after | self._files if after.get(path) != self._files.get(path)}
        if self._restore_files() and not given.writes():
            if not (folders := given.added_to()):
                yield "writes a file"
            elif touched & self._files.keys():
                yield "changes a file that was there"
            elif not all(any(_is_on_the_way(path, each) for each in folders) for path in touched):
                yield "adds a file elsewhere"
        elif any(Path(path).resolve().is_relative_to(self.folder) for path in opened) and not given.reads():
            yield "opens a file"

    def _contents(self):
        paths = self.folder.rglob("*") if os.listdir(self.folder) else ()
        return {path: path.is_file() and path.read_bytes() for path in paths}

    def _restore_files(self):
        """Whether there was anything to restore."""
        if (now := self._contents()) == self._files:
            return False
        for path in sorted(now, reverse=True):
            path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()
        for path, content in sorted(self._files.items()):
            path.mkdir() if content is False else path.write_bytes(content)
        return True

    def _reach(self, root):
        """The mutable objects in it, by id, and the address ranges of its arrays."""
        seen, mutable, spans, stack = {}, {}, [], [root]
        while stack and len(seen) < 5000:
            thing = stack.pop()
            if id(thing) in seen or issubclass(type(thing), (*_CODE, *_PLAIN, *self.immutable)):
                continue
            seen[id(thing)] = thing
            if _kind(type(thing)) is Kind.INERT:
                continue
            if (array := _as_array(thing)) is not None:
                mutable[id(thing)] = thing
                spans += [sys.modules["numpy"].lib.array_utils.byte_bounds(array)] if array.size else []
                stack += list(array.flat) if array.dtype == object else []
                continue
            if issubclass(type(thing), _MUTABLE) or type(thing).__dictoffset__:
                mutable[id(thing)] = thing
            stack += gc.get_referents(thing)
        return mutable, spans


class _Given:
    """One call's arguments, and what the description says of them."""

    def __init__(self, callee, receiver, args, kwargs):
        self.callee, self.args, self.kwargs = callee, args, kwargs
        self.receivers = [] if receiver is _NO_RECEIVER else [receiver]
        self.arguments = [*args, *kwargs.values()]
        self.all = self.receivers + self.arguments
        self.first = self.all[:1]

    @functools.cached_property
    def named(self):
        signature = names.signature(self.callee.thing, self.callee.is_method)
        parameters = signature.parameters.values() if signature else ()
        by_position = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        return dict(zip(by_position, self.args, strict=False)) | self.kwargs

    @functools.cached_property
    def calls(self):
        return [
            call
            for call in self.callee.calls
            if (not call.when or any(map(self._holds, call.when)))
            and not any(map(self._rules_out, call.unless))
        ]

    def _rules_out(self, parameter):
        if parameter.default:
            return self._holds(parameter)
        return any(value is not None for value in self.picked([parameter]))

    def only_looks(self):
        return any(call.looks for call in self.calls)

    def added_to(self):
        parameters = [each for call in self.calls for each in call.adds]
        folders = (next(filter(None, self.picked([each])), each.default) for each in parameters)
        return [Path(folder).resolve() for folder in folders if folder]

    def _holds(self, parameter):
        values = self.picked([parameter])
        if parameter.default is not None:
            return parameter.default in map(str, values)
        return any(map(_is_set, values))

    def picked(self, parameters):
        found = []
        for parameter in parameters:
            if parameter.position is not None and "." not in "".join(parameter.names):
                found += self.args[parameter.position : parameter.position + 1]
            for name in parameter.names:
                if name == ALL:
                    found += self.arguments
                elif name == SELF:
                    found += self.receivers
                elif "." in name:
                    holder, *steps = name.split(".")
                    for each in self.receivers if holder == SELF else [self.named.get(holder)]:
                        found.append(functools.reduce(lambda x, step: getattr(x, step, None), steps, each))
                elif name in self.named:
                    found.append(self.named[name])
        return found

    def _by_keywords(self):
        in_place = any(
            _is_set(value) and (name == "inplace" or name.startswith("overwrite_"))
            for name, value in self.named.items()
        )
        return [self.named.get("out"), *(self.first if in_place else ())]

    def changed(self):
        return self._by_keywords() + [thing for call in self.calls for thing in self.picked(call.changes)]

    def sources(self):
        found = self._by_keywords() + (self.first if self.named.get("copy") is False else [])
        for call in self.calls:
            found += self.picked(call.keeps)
            if call.returns == "stream":
                found += self.all
            elif call.returns not in _UNRELATED:
                default = (
                    [Parameter(None, (ALL, SELF))] if call.returns in ("holder", "layers", "each") else None
                )
                found += self.picked(call.source or default) if call.source or default else self.first
        return found

    def generators(self):
        found = {name for call in self.calls for name in (*call.draws, *call.seeds)}
        for thing in self.all:
            for part in thing.modules() if _kind(type(thing)) is Kind.MODULE else [thing]:
                entry = next((entry for entry in catalog.types(type(part)) if entry.draws), None)
                if entry and all(getattr(part, name, True) for name in entry.when):
                    found.update(entry.draws)
        return found

    def _has_path(self, parameters):
        return any(each.default for each in parameters) or bool(self.picked(parameters))

    def writes(self):
        return any(self._has_path(call.writes + call.opens + call.makes_folder) for call in self.calls)

    def reads(self):
        return self.writes() or any(
            self._has_path(call.reads + call.may_read + call.adds) for call in self.calls
        )

    def describe(self, thing):
        return "self" if _among(thing, self.receivers) else f"its {type(thing).__name__} argument"


class _Pickler(pickle.Pickler):
    def persistent_id(self, thing):
        if isinstance(thing, _CODE):
            return id(thing)
        array = _as_array(thing)
        if array is None or array.dtype == object:
            return None
        flag = thing.requires_grad if hasattr(thing, "requires_grad") else array.flags.writeable
        return (array.dtype.str, array.shape, flag, array.tobytes())


def _outcome(function, given, opened):
    _watching.append(opened)
    try:
        return function(*given.args, **given.kwargs)
    except Exception:
        return _RAISED
    finally:
        _watching.pop()


def _state(thing):
    """Equal before and after, unless it changed."""
    if isinstance(thing, _PLAIN):
        return None
    stream = io.BytesIO()
    with contextlib.suppress(Exception):  # what came before the part that cannot be pickled still counts
        _Pickler(stream).dump(thing)
    return stream.getvalue()


def _as_array(thing):
    """A numpy array on the same memory, if it is an array or a tensor."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if numpy and isinstance(thing, numpy.ndarray | bytearray | memoryview):
        return numpy.asarray(thing)
    if torch and isinstance(thing, torch.Tensor):
        with contextlib.suppress(Exception):
            if thing.layout is not torch.strided:
                thing = thing._values() if thing.layout is torch.sparse_coo else thing.values()
            thing = thing.detach()
            return (thing.conj() if thing.is_conj() else thing).numpy()
    return None


def _generators():
    states = {"random": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        _, key, *rest = numpy.random.get_state()
        states["numpy"] = (key.tobytes(), *rest)
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().numpy().tobytes()
    return states


def _overlap(left, right):
    return bool(left[0].keys() & right[0].keys()) or any(
        a < d and c < b for a, b in left[1] for c, d in right[1]
    )


@functools.cache
def _kind(cls):
    return next((entry.kind for entry in catalog.types(cls) if entry.kind), None)


def _is_stateful(thing):
    """Whether any use of it counts as a change."""
    return hasattr(type(thing), "__next__") or _kind(type(thing)) is Kind.STATEFUL


def _is_on_the_way(path, folder):
    return path.is_relative_to(folder) or folder.is_relative_to(path)


def _is_set(value):
    return value is not None and not (isinstance(value, int | float) and not value)


def _among(thing, things):
    return any(thing is each for each in things)


def _may_call(callee):
    return callee.calls and not any(call.alone or call.thread or call.runs for call in callee.calls)


def _chosen(holder, only, skip):
    public = (name for name in dir(holder) if not name.startswith("_") or name in only.split())
    return [name for name in public if _matches(name, only) and not _matches(name, skip)]


def _matches(name, patterns):
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split())


def _entries(members):
    return [call for calls in members.named.values() for call in calls] + [c for _, c in members.patterns]


def _imported(dotted):
    try:
        with warnings.catch_warnings(action="ignore"):
            return pkgutil.resolve_name(dotted)
    except (ImportError, AttributeError, ValueError):
        return names.MISSING


def _subclasses(cls):
    found, stack = {}, [cls]
    while stack:
        new = [each for each in type.__subclasses__(stack.pop()) if id(each) not in found]
        found.update((id(each), each) for each in new)
        stack += new
    return list(found.values())


@functools.cache
def _compiled(text):
    return compile(text, "<sample>", "eval")


@functools.cache
def _install_hook():
    sys.addaudithook(_audit)


def _audit(event, arguments):
    if not _watching:
        return
    if event in _REFUSED:
        raise PermissionError(f"a sample call may not use {event}")
    if event == "open" and isinstance(arguments[0], int):
        if arguments[0] < 10:  # a sample's number, taken for a descriptor, which the call would close
            raise PermissionError("a sample call may not use the process's descriptors")
    elif event in ("open", "os.listdir", "os.scandir") and not isinstance(arguments[0], int):
        path = os.fsdecode(arguments[0] or ".")
        if not sys._getframe(1).f_code.co_filename.startswith("<frozen importlib"):
            _watching[-1].append(path)

"""Which kind of object each library type is. Types are named, so that no library is imported."""

from __future__ import annotations

from gpucells.model.objects import Kind

# package.Class, matched against every class in a type's ancestry.
_TYPES = {
    Kind.INERT: """
        builtins.NoneType builtins.int builtins.float builtins.complex builtins.str builtins.bytes
        builtins.range builtins.slice builtins.ellipsis builtins.NotImplementedType builtins.module
        builtins.code builtins.frame builtins.traceback builtins.BaseException builtins.wrapper_descriptor
        builtins.method_descriptor builtins.getset_descriptor builtins.member_descriptor
        builtins.classmethod_descriptor builtins.PyCapsule weakref.ReferenceType
        abc._abc_data collections._tuplegetter contextvars.ContextVar dataclasses.Field
        dataclasses._DataclassParams dataclasses._MISSING_TYPE datetime.date datetime.time datetime.timedelta
        datetime.tzinfo decimal.Decimal enum.Enum fractions.Fraction logging.Filterer
        operator.itemgetter operator.attrgetter pathlib.PurePath re.Pattern re.Match uuid.UUID
        types.GenericAlias types.UnionType typing._Final typing.TypeVar multiprocessing.BaseContext
        typing.Union typing.ParamSpec typing.TypeVarTuple typing.NoDefaultType annotationlib.ForwardRef
        threading.Barrier threading.Event
        traitlets.Configurable IPython.ExitAutocall ipykernel.OutStream
        numpy.number numpy.bool numpy.bool_ numpy.datetime64 numpy.dtype numpy.ufunc
        numpy._ArrayFunctionDispatcher pandas.ExtensionDtype pandas.NAType pandas.BlockValuesRefs
        torch.dtype torch.device torch.Size torch.layout torch.memory_format torch.finfo torch.iinfo
        torch.OpOverload torch.OpOverloadPacket cupy.ufunc
    """,
    Kind.CONTAINER: """
        builtins.list builtins.tuple builtins.dict builtins.set builtins.frozenset builtins.cell
        builtins.mappingproxy builtins.dict_keys builtins.dict_values builtins.dict_items collections.deque
        collections.UserDict collections.UserList collections.ChainMap
    """,
    Kind.RECORD: """
        types.SimpleNamespace argparse.Namespace functools.partial functools.cached_property
        builtins.method builtins.property builtins.staticmethod builtins.classmethod typing.TypeAliasType
        string.Template string.Interpolation
    """,
    Kind.SEALED: """
        torch.Dataset torch.Sampler torch.BatchSampler torch.Distribution torchvision.Compose
        torchvision.ToTensor pandas.NDFrame pandas.Index pandas.ExtensionArray polars.DataFrame polars.Series
        scipy._spbase datasets.Dataset pyarrow.Table PIL.Image omegaconf.Container
    """,
    Kind.LOADER: "torch.DataLoader",
    Kind.BUFFER: "torch.Tensor numpy.ndarray cupy.ndarray builtins.bytearray builtins.memoryview array.array",
    Kind.MODULE: "torch.Module",
    Kind.STATEFUL: """
        torch.Generator torch.Optimizer numpy.Generator numpy.RandomState cupy.Generator cupy.RandomState
        random.Random
    """,
    Kind.THREAD_BOUND: """
        sqlite3.Connection sqlite3.Cursor asyncio.AbstractEventLoop asyncio.Future thread._local
    """,
    Kind.SETTINGS: "os._Environ matplotlib.RcParams",
}
_KIND_BY_NAME = {name: kind for kind, names in _TYPES.items() for name in names.split()}
_NEUTRAL_BASES = {"builtins.object", "typing.Generic", "typing.Protocol", "abc.ABC"}


def qualified(cls: type) -> str:
    return f"{str(cls.__module__).partition('.')[0].lstrip('_')}.{cls.__name__}"


def kind_of(cls: type, notebook: str) -> Kind:
    """`notebook` is the name of the module that the notebook's own classes belong to."""
    names = [qualified(base) for base in cls.__mro__ if base.__module__ != notebook]
    known = next((_KIND_BY_NAME[name] for name in names if name in _KIND_BY_NAME), None)
    if known in (Kind.INERT, Kind.THREAD_BOUND):
        return known
    if any("__next__" in vars(base) for base in cls.__mro__):
        return Kind.STATEFUL
    if known:
        return known
    if cls is object:
        return Kind.INERT
    return Kind.RECORD if _NEUTRAL_BASES.issuperset(names) else Kind.UNKNOWN

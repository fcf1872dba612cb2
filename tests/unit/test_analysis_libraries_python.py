"""Check the descriptions of the standard library, IPython, its widgets, tqdm and gpucells."""

import array
import builtins
import collections
import gzip
import importlib
import io
import pickle
import tarfile
import zipfile

import pytest
from harness.described import Trial, misspelt

from gpucells.analysis.libraries.catalog import catalog
from gpucells.model.objects import Kind


def samples(text):
    """Argument lists, with the empty one."""
    return ["", *map(str.strip, text.split("|"))]


MODULES = """
    array collections configparser dataclasses datetime decimal fractions io json pathlib random re statistics
    struct tarfile zipfile
"""
NEWER_PYTHONS = """
    annotationlib.* compression.zstd string.Interpolation typing.NoDefaultType typing.TypeAliasType
    typing.is_protocol typing.override *.from_number *.is_integer *.binomialvariate *.shutdown
    array.array.clear heapq.*_max builtins.bytearray.resize builtins.memoryview.count
    builtins.memoryview.index copy.replace glob.translate fnmatch.filterfalse itertools.batched
    operator.is_none operator.is_not_none os.*junction os.path.splitroot os.process_cpu_count
    os.reload_environ pathlib.Path.copy* pathlib.Path.move* pathlib.Path.from_uri pathlib.Path.is_junction
    pathlib.Path.walk *.full_match *.with_segments re.PatternError uuid.uuid[678]
"""
NEWER_JUPYTER = """
    IPython.core.display_functions ipywidgets.*Input ipywidgets.*[Tt]imePicker ipywidgets.Stack *.blur *.focus
"""
ONLY_IN_A_SHELL = "builtins.display builtins.get_ipython IPython.InteractiveShell.register_magics"
ONLY_ON_INSTANCES = "functools._lru_cache_wrapper.cache_parameters tempfile._TemporaryFileWrapper.*"
MADE_UP = "collections.NamedTuple"

SCALARS = samples("""
    2 | 0.5 | 2, 3 | 0.1, 0.2, 0.3 | 2020, 1, 2 | 'ab' | '[[1]]' | 'a', 'banana' | 'a', 'b', 'banana' |
    b'YWJj' | b'a', b'b' | ['a', 'b'] | [3.0, 1.0, 2.0] | [1, 2, 4], [2, 3, 9]
""")
BUFFERS = samples("""
    bytearray(b'YWJj') | '<i', 1 | '<i', bytearray(4) | '<i', bytearray(4), 0, 1 | bytearray(4), 0, 1
""")
OBJECTS = samples("""
    2 | 2, 3 | 'a' | rows() | rows(), 1 | rows(), rows() | rows(), 0, [0] | 2, rows() | 0, [0] | len |
    len, rows() | max, rows() | table() | table(), 'a' | table(), table() | 'z', [0] | {1, 2} |
    iter(rows()) | iter([]), [0] | [], default=[0] | a=[0] | Point([0]) | Point([0]), x=[1] | Point
""")
STREAMS = samples("""
    io.StringIO('[]') | rows(), io.StringIO() | rows(), io.BytesIO() | pickled | io.BytesIO(pickled)
""")
# No numbers, which would be taken for descriptors.
PATHS = samples("""
    'data.txt' | 'folder' | 'empty' | 'new' | '*.txt' | '*', root_dir='folder' | 'new', 'w' |
    'data.txt', 'new' | 'data.txt', 'data.txt' | 'folder', 'new' | 'data.gz' | 'data.zip' | 'data.tar' |
    'data.zip', 'new' | 'new', 'zip', 'folder' | b'bytes' | 'w' | dir='folder' | 'data.xml'
""")


@pytest.fixture
def files(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "folder").mkdir()
    for name in ("data.txt", "folder/inner.txt"):
        (tmp_path / name).write_text("[section]\nkey = 1\n")
    (tmp_path / "data.xml").write_text("<a><b/></a>")
    (tmp_path / "data.gz").write_bytes(gzip.compress(b"text"))
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("new", "text")
    with tarfile.open(tmp_path / "data.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("new"), io.BytesIO())


@pytest.fixture
def trial(tmp_path):
    namespace = {name: importlib.import_module(name) for name in MODULES.split()}
    namespace |= {
        "rows": lambda: [[3], [1], [2]],
        "table": lambda: {"a": [1], "b": [2]},
        "Point": namespace["dataclasses"].make_dataclass("Point", ["x"]),
        "pickled": pickle.dumps([1]),
    }
    return Trial(tmp_path, namespace)


def assert_true_of(trial, at_least):
    assert trial.faults == []
    assert len(trial.exercised) >= at_least


@pytest.mark.parametrize("package", "os IPython ipykernel traitlets ipywidgets tqdm gpucells".split())
def test_every_name_exists(package):
    elsewhere = NEWER_PYTHONS, NEWER_JUPYTER, ONLY_IN_A_SHELL, ONLY_ON_INSTANCES, MADE_UP

    assert misspelt(package, " ".join(elsewhere)) == []


def test_every_builtin_is_described():
    own = type | type(len)  # debuggers add functions of theirs
    public = [name for name, thing in vars(builtins).items() if isinstance(thing, own) and name[0] != "_"]

    assert len(public) > 100
    assert [name for name in public if not catalog.function(f"builtins.{name}").calls] == []


def test_every_method_of_the_usual_types_is_described():
    classes = [
        str,
        bytes,
        bytearray,
        memoryview,
        int,
        float,
        complex,
        range,
        list,
        tuple,
        dict,
        set,
        frozenset,
    ]
    classes += [collections.deque, collections.Counter, collections.OrderedDict, collections.defaultdict]
    methods = [(cls, name) for cls in (*classes, array.array) for name in dir(cls) if name[0] != "_"]

    assert [each for each in methods if callable(getattr(*each)) and not catalog.method(*each).calls] == []


@pytest.mark.parametrize(
    ("kind", "classes"),
    [
        (Kind.INERT, "types.NoneType types.CodeType pathlib.PosixPath logging.RootLogger threading.Event"),
        (Kind.CONTAINER, "collections.Counter types.MappingProxyType types.CellType"),
        (Kind.STATEFUL, "io.BytesIO gzip.GzipFile queue.LifoQueue random.SystemRandom tqdm.auto.tqdm"),
        (Kind.THREAD_BOUND, "asyncio.BoundedSemaphore asyncio.Task sqlite3.Connection threading.local"),
    ],
)
def test_subclasses_and_aliases_have_their_kind(kind, classes):
    for module, _, name in (each.rpartition(".") for each in classes.split()):
        assert catalog.types(getattr(importlib.import_module(module), name))[0].kind is kind, name


def test_functions_of_values(trial):
    # The interpreter has its own rules for some, and others ask the user or open files.
    not_here = """breakpoint copyright credits delattr enumerate eval exec getattr globals help input license
        locals open setattr super type vars zip"""
    trial.functions("builtins", OBJECTS, skip=f"{not_here} *Warning [B-J]*Error")
    trial.functions("itertools functools", OBJECTS, skip="product zip_longest partial update_wrapper wraps")
    trial.functions("bisect collections copy dataclasses heapq operator pprint random types", OBJECTS)
    trial.functions("weakref", OBJECTS, skip="finalize")  # which would call the samples at exit
    trial.functions("csv json pickle", [*STREAMS, "rows()", "'[[1]]'"], skip="partial")
    trial.functions("base64 binascii hashlib struct zlib", BUFFERS)
    trial.functions(
        """ast cmath datetime decimal difflib fnmatch fractions math random re secrets shlex statistics string
        textwrap unicodedata uuid""",
        SCALARS,
        skip="uuid1 uuid6",  # they may run a program to find the machine's address
    )

    assert_true_of(trial, 300)


def test_methods_of_values(trial):
    holders = """rows() | table() | tuple(rows()) | {1, 2, 3} | frozenset('ab') | collections.deque(rows())
        | collections.Counter('aab') | collections.OrderedDict(table())
        | collections.ChainMap(table()) | collections.UserDict(table()) | collections.UserList(rows())
        | collections.defaultdict(list, table()) | random.Random(0) | json.JSONEncoder()"""
    others = """'a b' | b'a b' | bytearray(b'ab') | memoryview(bytearray(2)) | (3) | 0.5 | io.BytesIO(b'ab')
        | array.array('i', [2, 3]) | re.compile('a') | re.match('(a)', 'a') | datetime.datetime(2020, 1, 2)
        | decimal.Decimal(2) | fractions.Fraction(1, 3) | statistics.NormalDist() | struct.Struct('<i')"""
    for receivers, arguments in ((holders, OBJECTS), (others, SCALARS + BUFFERS)):
        for receiver in receivers.split("|"):
            trial.methods(receiver.strip(), arguments)

    assert_true_of(trial, 300)


def test_calls_on_files(files, trial):
    trial.functions("os.path glob filecmp gzip bz2 lzma zipfile tarfile xml.etree.ElementTree", PATHS)
    trial.functions("shutil", PATHS, skip="chown")
    trial.functions("builtins io codecs", PATHS, only="open FileIO")
    trial.functions("tempfile", ["dir='folder'"], only="mkdtemp")
    trial.functions(
        "os",
        PATHS,
        only="""fspath link listdir lstat makedirs mkdir remove removedirs rename renames replace rmdir
            scandir stat symlink unlink walk""",
    )
    targets = samples("'new' | 'data.txt' | '*.txt' | 'w' | b'bytes'")
    for path in ("data.txt", "empty", "new"):
        trial.methods(f"pathlib.Path({path!r})", targets)
    trial.methods("zipfile.ZipFile('data.zip')", targets)
    trial.methods("tarfile.open('data.tar')", targets)
    trial.methods("configparser.ConfigParser()", targets, only="read")

    assert_true_of(trial, 100)


def test_display_objects_and_bars(files, trial):
    shown = samples("'<b>x</b>' | 'data.xml' | filename='data.xml' | rows() | table() | 2 | 'a', 2, 3")
    trial.functions("IPython.display", shown)
    trial.functions(
        "tqdm tqdm.contrib", ["rows(), disable=True", "2, disable=True"], skip="tqdm_notebook tnrange"
    )

    assert_true_of(trial, 25)

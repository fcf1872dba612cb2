"""Which description holds: by the release that is installed, and by who wrote it."""

import importlib
import json
import sys
import time

import pytest
from harness.tracing import Tracing

from gpucells.analysis.libraries import installed, sources
from gpucells.analysis.libraries.catalog import catalog
from gpucells.analysis.libraries.descriptions import read
from gpucells.core import reasons
from gpucells.cuda.devices.nvml import Driver
from gpucells.headless import doctor
from gpucells.model.claims import data_conflicts
from gpucells.model.errors import BadRequest

CELL = "import audiolib\naudiolib.resample(samples)"
OWN = "audiolib = audiolib:gpucells.toml"


def described(package="audiolib", versions=">=2,<3", names="resample"):
    return (
        f'package = "{package}"\nversions = "{versions}"\ncalls = [{{of = "{package}", names = "{names}"}}]'
    )


class Site(Tracing):
    def distribute(self, name, version, files, entry_point=""):
        """What pip leaves behind."""
        info = f"{name}-{version}.dist-info"
        files = files | {
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            f"{info}/entry_points.txt": f"[gpucells.descriptions]\n{entry_point}\n",
        }
        for path, text in (files | {f"{info}/RECORD": "".join(f"{path},,\n" for path in files)}).items():
            self.write(f"site-packages/{path}", text)
        importlib.invalidate_caches()

    def audiolib(self, version="2.1", description=None, entry_point=OWN, source=""):
        files = {"audiolib/__init__.py": source, "audiolib/gpucells.toml": description or described()}
        self.distribute("sound_tools_cpu", version, files, entry_point)


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = Site(monkeypatch, tmp_path)
    (tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    site.run("samples = [1]")
    catalog.configure()
    yield site
    site.close()
    catalog.configure()


def test_each_shipped_description_has_a_range_that_includes_what_is_installed():
    others = sources.SHIPPED.keys() - {"python", "gpucells"}

    assert not sorted(name for name in others if not sources.shipped(name).versions)
    assert not catalog.problems()


def test_a_package_ships_its_own_and_is_not_imported_for_it(site):
    site.audiolib(source="raise SystemExit")

    assert site.conflicts(CELL, CELL) == []
    assert site.conflicts(CELL, "import audiolib\naudiolib.other()")
    assert "audiolib" not in sys.modules


@pytest.mark.parametrize(
    ("version", "holds"),
    [("2.0.0.dev0", True), ("2.5rc1", True), ("2.9+cu130", True), ("1.9", False), ("3.0a1", False)],
)
def test_it_holds_only_for_its_range(site, version, holds):
    site.audiolib(version)
    why = f"the description of `audiolib` is for >=2,<3, but {version} is installed"

    assert (site.conflicts(CELL, CELL) == []) == holds
    assert catalog.why_undescribed("audiolib.resample") == ("" if holds else why)
    assert (why in catalog.problems()) != holds


def test_the_imported_release_counts_and_not_one_installed_over_it(site):
    site.audiolib("2.1", source="__version__ = '1.0'\ndef resample(x): pass")
    assert site.conflicts(CELL, CELL) == []

    site.run("import audiolib")
    deadline = time.monotonic() + 30
    while catalog.description("audiolib") and time.monotonic() < deadline:
        time.sleep(0.05)

    assert "1.0 is installed" in catalog.why_undescribed("audiolib")
    assert site.conflicts(CELL, CELL)


def test_a_release_that_cannot_be_told_is_outside_the_range(site):
    site.write("site-packages/audiolib.py", "")
    site.write("mine.toml", described())
    catalog.configure(added=[read(site.folder / "mine.toml")])

    assert site.conflicts(CELL, CELL)
    assert "cannot be told" in catalog.why_undescribed("audiolib")


def test_an_editable_install_has_its_distributions_release(site, monkeypatch):
    site.write("checkout/src/audiolib/__init__.py", "")
    monkeypatch.syspath_prepend(site.folder / "checkout/src")
    source = {"url": (site.folder / "checkout").resolve().as_uri(), "dir_info": {"editable": True}}
    site.distribute("audiolib", "2.4", {"audiolib-2.4.dist-info/direct_url.json": json.dumps(source)})

    assert str(installed.release("audiolib", installed.place("audiolib"))) == "2.4"


def test_the_users_comes_first_then_the_packages_own_then_ours(site):
    def names():
        return list(catalog.description("omegaconf").owners["omegaconf"].named)

    site.write("site-packages/omegaconf/__init__.py", "")
    site.distribute("a_stubs", "1", {"stubs/a.toml": described("omegaconf")}, "omegaconf = stubs:a.toml")
    files = {"omegaconf/data/a.toml": described("omegaconf", names="theirs")}
    site.distribute("omegaconf", "2.3", files, "omegaconf = omegaconf.data:a.toml")
    assert names() == ["theirs"]

    site.write("mine.toml", described("omegaconf", names="mine"))
    catalog.configure(added=[read(site.folder / "mine.toml")])
    assert names() == ["mine"]


def test_what_a_package_disturbs_is_heeded_outside_the_range(site):
    site.audiolib("9", described() + '\ndisturbs = {json = "*.resample"}')

    assert "STATE json audiolib.resample" in site.conflicts(CELL, "import json\njson.dumps(1)")


def test_the_users_module_with_a_described_packages_name_is_followed(site):
    site.write("omegaconf.py", "def first(items): return items[0]")
    cell = "import omegaconf\nomegaconf.first(samples)"

    assert site.conflicts(cell, cell) == []
    assert not catalog.problems()


@pytest.mark.parametrize(
    ("description", "entry_point", "said"),
    [
        ("package = ", OWN, "gpucells.toml cannot be read"),
        (described(versions="two"), OWN, "Invalid specifier"),
        (described("numpy"), OWN, "is of `numpy`"),
        (None, "audiolib = audiolib:absent.toml", "No such file"),
        (None, "audiolib = audiolib", "not an installed `package:file.toml`"),
        (None, "audiolib = absent:a.toml", "not an installed `package:file.toml`"),
    ],
)
def test_a_broken_one_is_reported_once(site, caplog, description, entry_point, said):
    site.audiolib(description=description, entry_point=entry_point)

    for _ in range(2):
        assert site.conflicts(CELL, CELL)
        catalog.configure()

    (message,) = caplog.messages
    assert said in message and "`audiolib` is broken" in message


def test_damaged_metadata_of_another_distribution_hides_nothing(site):
    site.distribute("damaged", "1", {}, "no equals sign")
    site.audiolib()

    assert site.conflicts(CELL, CELL) == []


def test_a_bad_range_in_the_users_description_is_refused(site):
    site.write("mine.toml", described(versions="2.x"))

    with pytest.raises(BadRequest, match=r"mine\.toml cannot be read.*2\.x"):
        read(site.folder / "mine.toml")


def test_the_wait_and_the_doctor_say_that_the_release_is_why(site):
    site.audiolib("3.1")
    why = "the description of `audiolib` is for >=2,<3, but 3.1 is installed"

    conflict = next(data_conflicts(site.claims(CELL), site.claims(CELL)))

    assert why in reasons.waiting_for(conflict, "first")
    assert f"{why}.\n  Fix: " in doctor.report(doctor.Torch(), Driver(), [], None, catalog.problems())

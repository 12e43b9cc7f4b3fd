"""The shape of the package: the order of its imports."""

import ast
from importlib.util import resolve_name

import pytest
from conftest import ROOT

# A folder imports only from its own line and those above it. nbs/docs/running.md says what each is for.
LAYERS = [
    ["core"],
    ["data", "data/formats"],
    ["data/sets"],
    ["metrics"],
    ["engine"],
    ["models/parts"],
    ["models"],
    ["models/personal"],
    ["models/styled"],
    ["models/voice", "models/vlm", "models/fewshot"],
    ["runs"],
    ["report"],
    ["study"],
    ["benchmarks"],
    ["cli"],
]
LEVEL = {folder: level for level, folders in enumerate(LAYERS) for folder in folders}
PACKAGE = ROOT / "captionkit"


def imported_names(source, folder):
    "What a module of `folder` takes from the package, as dotted names. Imports in functions count too."
    package = f"captionkit.{folder.replace('/', '.')}"
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("ck", "captionkit"):
            yield f"captionkit.{node.attr}"


def level_of(name):
    "A public name belongs to no folder. Only the command may use those."
    parts = name.split(".")[1:]
    folder = next((folder for folder in ("/".join(parts[:2]), parts[0]) if folder in LEVEL), "cli")
    return LEVEL[folder]


def later_imports(source, folder):
    ours = [name for name in imported_names(source, folder) if name.startswith("captionkit.")]
    return [name for name in ours if "__" not in name and level_of(name) > LEVEL[folder]]


def test_every_module_is_in_a_folder_of_the_layout():
    modules = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")]
    loose = {path.as_posix() for path in modules if path.parent.as_posix() not in LEVEL}
    assert loose == {"__init__.py", "_modidx.py", "nn.py"}


@pytest.mark.parametrize("folder", LEVEL)
def test_a_folder_imports_from_no_later_one(folder):
    found = {path.name: later_imports(path.read_text("utf-8"), folder) for path in (PACKAGE / folder).glob("*.py")}
    assert len(found) > 1 and {name: later for name, later in found.items() if later} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from ...runs.captioner import load",
        "from ..neural import Sizes",
        "from .. import neural",
        "from captionkit.models.personal.mhtn import MHTN",
        "def late():\n    import captionkit.report.plots",
        "from captionkit.plots import plot_losses",
        "import captionkit as ck\nck.train",
    ],
)
def test_every_spelling_of_a_later_import_is_seen(source):
    assert later_imports(source, "models/parts")

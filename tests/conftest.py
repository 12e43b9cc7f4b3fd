import gc
import os
import re
import shutil
import sys
import uuid
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, settings
from servers import mock_server

import captionkit as ck
from captionkit.data.synthetic import synthetic_styled
from captionkit.models.registry import registered

settings.register_profile(
    "quick", derandomize=True, max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

ROOT = Path(__file__).parent.parent
MODELS = registered()
BUILT_IN = sorted(MODELS)


def api_examples(heading):
    "The Python of one section of the manual's page on the API."
    section = (ROOT / "nbs/docs/api.md").read_text("utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return "\n".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL))


def pytest_collection_finish():
    "Every training ends by collecting garbage, which would otherwise walk all that the libraries imported."
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def later_imports_are_frozen_too():
    before = len(sys.modules)
    yield
    if len(sys.modules) > before + 50:
        gc.collect()
        gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def scratch_workspace(tmp_path_factory):
    "Runs and cached features go to a temporary workspace, not the checkout's."
    folder = tmp_path_factory.mktemp("workspace")
    shutil.copy(ROOT / "settings.ini", folder)
    (folder / "nbs").symlink_to(ROOT / "nbs")
    before = Path.cwd()
    os.chdir(folder)
    yield folder
    os.chdir(before)


@pytest.fixture(scope="session", autouse=True)
def served():
    "`fewshot` asks a mock, whatever the environment names."
    with mock_server() as mock, pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAPTIONKIT_SERVER", mock.address)
        patch.delenv("CAPTIONKIT_API_KEY", raising=False)
        yield mock


@pytest.fixture(autouse=True)
def mirror(tmp_path_factory, monkeypatch):
    "The folder that stands for GitHub, so that no test reaches a real source. It is made by whoever fills it."
    folder = tmp_path_factory.getbasetemp() / f"mirror-{uuid.uuid4().hex}"
    monkeypatch.setenv("GIT_CONFIG_COUNT", "1")
    monkeypatch.setenv("GIT_CONFIG_KEY_0", f"url.{folder.as_uri()}/.insteadOf")
    monkeypatch.setenv("GIT_CONFIG_VALUE_0", "https://github.com/")
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    return folder


@pytest.fixture(scope="session")
def real_data():
    "Finds the folder that holds these real data sets, and skips the test where this machine lacks one."

    def holding(*names):
        for folder in (ROOT / "data/raw", ROOT.parent / "shared/data"):
            if all((folder / name).exists() for name in names):
                return folder
        pytest.skip(f"needs {' and '.join(names)} in data/raw")

    return holding


@pytest.fixture(scope="session")
def posts_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("posts")


@pytest.fixture(scope="session")
def posts(posts_folder) -> pd.DataFrame:
    return ck.synthetic_posts(posts_folder, users=8, posts_per_user=20)


@pytest.fixture(scope="session")
def styled(tmp_path_factory) -> pd.DataFrame:
    return synthetic_styled(tmp_path_factory.mktemp("styled"), ["positive", "negative"], images=80)


@pytest.fixture(scope="session")
def mhtn_folder(posts, tmp_path_factory):
    out = tmp_path_factory.mktemp("mhtn")
    ck.train(posts, "mhtn", out=out, profile="smoke", epochs=12, device="cpu")
    return out


@pytest.fixture(scope="session")
def mhtn(mhtn_folder):
    return ck.load(mhtn_folder, device="cpu")


@pytest.fixture
def browser(tmp_path):
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not (chromium and shutil.which("chromedriver")):
        pytest.skip("needs Chromium and ChromeDriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in (
        "headless",
        "disable-background-networking",
        "disable-component-update",
        "disable-sync",
        "no-first-run",
    ):
        options.add_argument(f"--{flag}")
    options.add_argument("--no-sandbox")  # its sandbox does not start in a container
    options.add_experimental_option("prefs", {"download.default_directory": str(tmp_path)})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        phone = {"width": 390, "height": 760, "deviceScaleFactor": 1, "mobile": True}
        driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
        yield driver

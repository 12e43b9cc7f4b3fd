"""What is imported when, and Ctrl-C before the work has begun. Each test needs a new interpreter."""

import subprocess
import sys

import pytest
from conftest import BUILT_IN

import captionkit as ck
from captionkit.benchmarks.suite import BENCHMARKS
from captionkit.cli import flags
from captionkit.data import reading


def python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)


def loaded_after(code, *arguments):
    done = python(f"import atexit, sys\natexit.register(lambda: print(*sys.modules))\n{code}", *arguments)
    assert "Traceback" not in done.stderr, done.stderr
    return done, set(done.stdout.splitlines()[-1].split())


@pytest.mark.parametrize("line, code", [("--help", 0), ("train --help", 0), ("--version", 0), ("trian", 2), ("", 2)])
def test_the_help_and_a_wrong_command_line_need_only_the_standard_library(line, code):
    done, loaded = loaded_after("from captionkit.cli.program import main\nsys.exit(main())", *line.split())
    assert done.returncode == code and "captionkit.cli.flags" in loaded
    assert not {"torch", "numpy", "pandas"} & loaded


def test_the_help_lists_what_there_is():
    assert list(flags.model_modules()) == BUILT_IN and flags.POST_FORMATS == reading.FORMATS
    assert list(BENCHMARKS) == flags.BENCHMARKS


def test_reading_and_scoring_do_not_import_torch(posts, posts_folder):
    code = """
import captionkit as ck
posts = ck.read_posts(sys.argv[1])
captions = dict.fromkeys(ck.items(ck.prepare(posts)).id, "golden sunset")
ck.compare({"only": ck.score(captions, captions, ["cider", "copied"], posts=posts)})
"""
    done, loaded = loaded_after(code, posts_folder / "posts.csv")
    assert done.returncode == 0 and "pandas" in loaded and "torch" not in loaded


def test_a_command_without_a_model_does_not_import_torch(posts, posts_folder, tmp_path):
    line = "items", posts_folder / "posts.csv", "--out", tmp_path / "items.jsonl"
    done, loaded = loaded_after("from captionkit.cli.program import main\nsys.exit(main())", *line)
    assert done.returncode == 0 and "pandas" in loaded and "torch" not in loaded


def test_repeat_last_is_scored_without_torch(posts, posts_folder, tmp_path):
    ck.train(posts, "repeat_last", out=tmp_path)
    line = "compare", f"one={tmp_path}", f"other={tmp_path}", "--posts", posts_folder / "posts.csv"
    done, loaded = loaded_after("from captionkit.cli.program import main\nsys.exit(main())", *line)
    assert done.returncode == 0 and "other" in done.stdout and "torch" not in loaded


@pytest.mark.slow
def test_no_public_name_loads_a_plotting_or_notebook_library():
    _, loaded = loaded_after(
        "from captionkit import *\nimport captionkit.cli.commands, captionkit.models.registry as r\nr.registered()"
    )
    assert "captionkit.models.voice.model" in loaded
    assert not {"matplotlib", "seaborn", "IPython", "nbdev", "fastcore", "papermill"} & loaded


# Presses Ctrl-C in the middle of an import which, like a compiled library's, turns that into another error.
INTERRUPTED = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
class Finder:
    def find_spec(self, name, *_):
        if name == sys.argv[1]:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise ImportError("the library did not initialise") from None
from captionkit.cli.program import main
sys.meta_path.insert(0, Finder())
sys.exit(main(["benchmark"]))
"""


@pytest.mark.parametrize("module", ["argparse", "torch"])
def test_an_interruption_during_start_up_gives_no_traceback(module):
    done = python(INTERRUPTED, module)
    assert (done.returncode, done.stderr) == (130, "captionkit: interrupted. Run the same command to carry on.\n")

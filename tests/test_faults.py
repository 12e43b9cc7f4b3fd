"""Kills, a full disk, other jobs, and input past the limits."""

import errno
import gzip
import itertools
import json
import os
import shutil
import struct
import subprocess
import sys
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import captionkit as ck
from captionkit.core.settings import ImageSettings
from captionkit.data.backbones import describe_backbone
from captionkit.data.features import CachedFeatures

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc and Linux's limits on a process")

RECIPE = {"profile": "smoke", "epochs": 2, "width": 8, "device": "cpu"}


def trained(posts, folder):
    ck.train(posts[:10], out=folder / "run", cache=folder / "cache", **RECIPE)
    assert not list(folder.glob("run/**/*.partial"))
    return (folder / "run/model/weights.safetensors").read_bytes()


@pytest.fixture(scope="module")
def expected(posts, tmp_path_factory):
    "The weights of a training that nothing disturbs."
    return trained(posts, tmp_path_factory.mktemp("undisturbed"))


@pytest.mark.slow
def test_a_kill_in_any_write_of_extraction_or_training_loses_nothing(posts, expected, tmp_path, monkeypatch):
    "A kill leaves the disk as it is at that moment. Every write of ours ends in fsync, so we copy the disk there."
    live = tmp_path.resolve() / "live"
    killed = []

    def copy_with_a_torn_write(file):
        killed.append(shutil.copytree(live, tmp_path / str(len(killed))))
        torn = killed[-1] / Path(f"/proc/self/fd/{file}").readlink().relative_to(live)
        os.truncate(torn, max(torn.stat().st_size - 5, 0))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copy_with_a_torn_write)
        trained(posts, live)
    assert len(killed) >= 14
    assert [folder.name for folder in killed if trained(posts, folder) != expected] == []


@pytest.mark.slow
def test_a_disk_that_fills_in_any_write_loses_nothing_and_the_remedy_is_given(posts, expected, tmp_path, monkeypatch):
    for moment in itertools.count():

        def filling(file, calls=iter([False] * moment)):  # noqa: B008
            if next(calls, True):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", filling)
            try:
                trained(posts, tmp_path / str(moment))
                break
            except OSError as error:
                assert "Free some space" in str(error) and str(tmp_path) in str(error)
        assert not list(tmp_path.rglob("*.partial")) and trained(posts, tmp_path / str(moment)) == expected
    assert moment >= 14


def test_jobs_that_share_a_cache_store_each_image_once(posts, tmp_path, monkeypatch):
    images = posts.image[:60].tolist()

    def job(seed, cache=tmp_path / "shared"):
        source = CachedFeatures(describe_backbone(ImageSettings(backbone="pixels")), cache, torch.device("cpu"))
        source(np.random.default_rng(seed).permutation(images).tolist())
        return source(images)

    monkeypatch.setattr("captionkit.data.features.images_at_once", lambda *_: 4)
    alone = job(0, tmp_path / "alone")
    with ThreadPoolExecutor(3) as jobs:
        for features in jobs.map(job, range(3)):
            assert np.array_equal(features[:], alone[:]) and len(features.array) == len(alone.array)


CAPPED = """
import json, resource, sys, openpyxl, captionkit as ck
from captionkit.data.images import bad_images
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**31,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(sum(resource.getrusage(0)[:2])) + 60,) * 2)
said = {}
for name in sys.argv[1:]:
    try:
        said[name] = str(bad_images([name])[name]) if name.endswith(".png") else f"read {len(ck.read_posts(name))}"
    except ValueError as error:
        said[name] = str(error)
print(json.dumps(said))
"""


def empty_png(width, height):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", b"") + chunk(b"IEND", b"")


@pytest.mark.slow
def test_input_past_a_limit_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    spaces = b" " * 100 * 2**20
    archives = {"bomb.zip": (spaces, 8), "deep.zip": (b"[" * 10**6, 8), "bzip2.zip": (b"[]", 12)}
    for name, (content, method) in archives.items():
        with zipfile.ZipFile(tmp_path / name, "w", method) as archive:
            archive.writestr("content/posts_1.json", content)
    bomb = (tmp_path / "bomb.zip").read_bytes()
    files = {
        "bomb.xlsx": bomb,
        "lying.zip": bomb.replace(struct.pack("<I", len(spaces)), struct.pack("<I", 100)),
        "yfcc100m-line.gz": gzip.compress(spaces[: 2**24]) * 200,
        "yfcc100m-lines.gz": gzip.compress(b"\n" * 2**24) * 20,
        "deep.jsonl": b'{"caption": "a", "more": ' + b"[" * 10**7,
        "long.csv": b"caption\n" + b"a" * 10**7,
        "long.jsonl": b'{"caption": "' + b"a " * 10**7 + b'"}',
        "large.png": empty_png(13_000, 13_000),
        "huge.png": empty_png(10**6, 10**6),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    expected = dict.fromkeys(["bomb.zip", "bomb.xlsx", "yfcc100m-lines.gz"], "over 100 times its size")
    expected |= dict.fromkeys(["deep.zip", "deep.jsonl"], "nested more than 200")
    expected |= dict.fromkeys(["long.csv", "long.jsonl"], "20,000 characters")
    expected |= dict.fromkeys(["large.png", "huge.png"], "150,000,000 pixels")
    expected |= {"bzip2.zip": "Unpack it yourself", "lying.zip": "is damaged", "yfcc100m-line.gz": "over 2 MB long"}
    said = json.loads(subprocess.check_output([sys.executable, "-c", CAPPED, *expected], cwd=tmp_path))
    assert {name: said[name] for name in expected if expected[name] not in said[name]} == {}


def test_a_read_only_cache_serves_what_it_has_and_says_what_to_do_for_the_rest(mhtn_folder, posts, tmp_path):
    captioner = ck.load(mhtn_folder, cache=tmp_path / "cache")
    caption = captioner.caption(posts.image[0])
    with patch("captionkit.data.store.FileLock", side_effect=OSError(errno.EROFS, "Read-only file system")):
        assert captioner.caption(shutil.copy(posts.image[0], tmp_path)) == caption
        with pytest.raises(OSError, match=r"cache.* is read-only.*cache="):
            captioner.caption(posts.image[1])


@pytest.mark.parametrize("recorded", [True, False])
def test_losses_that_are_cut_short_are_noticed(mhtn_folder, tmp_path, recorded):
    run = shutil.copytree(mhtn_folder, tmp_path / "run")
    if not recorded:  # as format 1 was first written
        record = json.loads((run / "run.json").read_text())
        (run / "run.json").write_text(json.dumps({name: record[name] for name in record.keys() - {"loss_rows"}}))
    captioner, whole = ck.load(run), (run / "losses.csv").read_text()
    assert len(captioner.losses) == 12
    lines = whole.splitlines(keepends=True)
    for cut in ["", whole[:9], lines[0], "".join(lines[:2]), whole[:-3], *["".join(lines[:-1])] * recorded]:
        (run / "losses.csv").write_text(cut)
        with pytest.raises(ValueError, match="losses.csv is missing or cut short"):
            captioner.losses  # noqa: B018

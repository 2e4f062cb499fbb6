import bz2
import gzip
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import numpy as np
import pytest

from beer_flwr.errors import ConfigError

ROWS = b"-1 3:1 123:1 \n+1 1:1\n"


@pytest.fixture
def data_sets(paper):
    module = paper("data_sets")
    yield module
    module.a9a.cache_clear()


@pytest.fixture
def served(tmp_path, monkeypatch, data_sets):
    """A folder that stands in for the collection's site."""
    (folder := tmp_path / "site").mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as site:
        Thread(target=site.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(data_sets, "A9A_URL", f"http://127.0.0.1:{site.server_port}/")
        monkeypatch.setattr(data_sets, "user_cache_path", lambda name: tmp_path / "cache")
        yield folder
        site.shutdown()


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [
        ("", lambda rows: b"\xef\xbb\xbf" + rows.replace(b"\n", b"\r\n")),
        (".gz", gzip.compress),
        (".bz2", bz2.compress),
    ],
)
def test_a9a_is_read_however_it_was_saved(tmp_path, data_sets, suffix, pack):
    for name in ("a9a", "a9a.t"):
        (tmp_path / f"{name}{suffix}").write_bytes(pack(ROWS))
    features, labels = data_sets.a9a(tmp_path)[0]
    assert labels.tolist() == [-1, 1]
    assert np.argwhere(features).tolist() == [[0, 2], [0, 122], [0, 123], [1, 0], [1, 123]]
    assert features.max() == pytest.approx(1 / 1.3486)


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(ROWS, mtime=0)[:-9],
        gzip.compress(b"", mtime=0),
        gzip.compress(ROWS, mtime=0)[:10] + b"\xff" * 9,
    ],
)
def test_a_damaged_file_is_named(tmp_path, data_sets, content):
    (tmp_path / "a9a.gz").write_bytes(content)
    with pytest.raises(ConfigError, match=r"a9a\.gz is not a whole copy"):
        data_sets.a9a(tmp_path)


def test_it_is_downloaded_once_and_only_if_sound(tmp_path, data_sets, served):
    with pytest.raises(ConfigError, match=r"cannot download .* name its folder"):
        data_sets.a9a()
    (served / "a9a").write_text("<html>Please log in</html>")
    with pytest.raises(ConfigError, match="not a whole copy"):
        data_sets.a9a()
    assert not (tmp_path / "cache").exists()

    for name in ("a9a", "a9a.t"):
        (served / name).write_bytes(ROWS)
    first = data_sets.a9a()
    (served / "a9a").unlink()
    data_sets.a9a.cache_clear()
    np.testing.assert_equal(data_sets.a9a(), first)

"""The paper's data sets, from a folder that holds their files or into which they are downloaded.

a9a is from the LIBSVM collection (Chang and Lin), after Platt's encoding of UCI Adult (Becker and
Kohavi). Fashion-MNIST is by Zalando Research (Xiao, Rasul and Vollgraf).
"""

import bz2
import gzip
import zlib
from functools import cache
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

import numpy as np
from platformdirs import user_cache_path

from beer_flwr.errors import ConfigError
from beer_flwr.fleet.storage import write_atomically

A9A_URL = "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/binary/"
FASHION_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")

_A9A_FEATURES = 123
_A9A_SCALE = 1.3486  # as in the authors' code
_UNPACK = {"": bytes, ".gz": gzip.decompress, ".bz2": bz2.decompress}


@cache
def a9a(folder=None):
    """(features, labels of -1 and 1) for training and for testing, with a column of bias."""
    return tuple(_read(folder, name, A9A_URL + name, _libsvm) for name in ("a9a", "a9a.t"))


@cache
def fashion_mnist(folder=None):
    """(standardized pixels, labels) for training and for testing."""
    if folder is None and DEBIAN_FASHION.is_dir():
        folder = DEBIAN_FASHION

    def read(name, parse):
        return _read(folder, name, f"{FASHION_URL}{name}.gz", parse)

    return tuple(
        (read(f"{part}-images-idx3-ubyte", _images), read(f"{part}-labels-idx1-ubyte", _labels))
        for part in ("train", "t10k")
    )


def _read(folder, name, url, parse):
    """Without a folder, the file is downloaded once into the user's cache."""
    place = Path(folder).expanduser() if folder else user_cache_path("beer-flwr")
    path = next((p for end in _UNPACK if (p := place / f"{name}{end}").is_file()), None)
    if path is None and folder:
        raise ConfigError(f"{place} has no {name} or {name}.gz. Download it from {url}")
    fresh = path is None
    path = path or place / url.rpartition("/")[2]
    try:
        content = _download(url) if fresh else path.read_bytes()
        parsed = parse(_UNPACK.get(path.suffix, bytes)(content))
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        origin = url if fresh else path
        raise ConfigError(f"{origin} is not a whole copy of {name}: {error}") from None
    if fresh:
        write_atomically(path, content)
    return parsed


def _download(url):
    try:
        with urlopen(url, timeout=30) as response:
            return response.read()
    except (OSError, HTTPException) as error:
        raise ConfigError(
            f"cannot download {url}: {error}. Fetch the data set by hand, and name its folder."
        ) from None


def _libsvm(content):
    rows = [line.split() for line in content.decode("utf-8-sig").splitlines() if line.strip()]
    if not rows:
        raise ValueError("it is empty")
    features = np.zeros((len(rows), _A9A_FEATURES + 1), np.float32)
    for row, words in zip(features, rows, strict=True):
        for word in words[1:]:
            column, value = word.split(":")
            row[int(column) - 1] = float(value)
    features[:, -1] = 1
    return features / np.float32(_A9A_SCALE), np.array([int(words[0]) for words in rows], np.int8)


def _images(content):
    pixels = np.frombuffer(content, np.uint8, offset=16).reshape(_count(content), 28 * 28)
    return ((np.arange(256, dtype=np.float32) / 255 - 0.286) / 0.353)[pixels]


def _labels(content):
    return np.frombuffer(content, np.uint8, offset=8).reshape(_count(content))


def _count(content):
    return int.from_bytes(content[4:8], "big")

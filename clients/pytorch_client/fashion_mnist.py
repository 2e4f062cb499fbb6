"""Fashion-MNIST (Zalando Research, MIT licence), read from its IDX files."""

import gzip
import hashlib
import math
import zlib
from functools import cache
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import torch
from filelock import FileLock
from platformdirs import user_cache_path
from torch.utils.data import DataLoader, TensorDataset

from beer_flwr.errors import ConfigError
from beer_flwr.tasks import NodeInfo, partition

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
SOURCE = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion"
MD5 = {  # as published with the data
    "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
}
MEAN, DEVIATION = 72.9, 90.0  # of the training pixels


def loaders(
    node: NodeInfo, folder: str | None, scheme: str, batch_size: int, workers: int = 0
) -> tuple[DataLoader, list[tuple[torch.Tensor, torch.Tensor]]]:
    """This node's share of the training set, and the whole test set in batches."""
    path = Path(folder).expanduser() if folder else DEBIAN if DEBIAN.is_dir() else download()
    images, labels = read(path, "train")
    own = partition(labels, node, scheme)
    train = DataLoader(
        TensorDataset(*_tensors(images[own], labels[own])),
        batch_size,
        shuffle=True,
        generator=torch.Generator().manual_seed(node.seed * node.count + node.index),
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    return train, _test_batches(path)


@cache  # `beer simulate` runs several nodes in one process
def read(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    images = _read_idx(folder / f"{split}-images-idx3-ubyte", dimensions=3)
    labels = _read_idx(folder / f"{split}-labels-idx1-ubyte", dimensions=1)
    if len(images) != len(labels):
        raise ConfigError(f"{folder} has {len(images)} {split} images but {len(labels)} labels.")
    return images, labels


def download(source: str = SOURCE) -> Path:
    """Once, into the user's cache folder."""
    folder = user_cache_path("fashion-mnist", ensure_exists=True)
    with FileLock(folder / "lock"):  # nodes on one machine start together
        for name, digest in MD5.items():
            path, url = folder / name, f"{source}/{name}"
            if path.exists() and hashlib.md5(path.read_bytes()).hexdigest() == digest:
                continue
            try:
                with urlopen(url, timeout=60) as response:
                    content = response.read()
            except OSError as error:
                raise ConfigError(
                    f"cannot download {url}: {error}. Name a folder that has the four IDX files, "
                    "or install Debian's dataset-fashion-mnist."
                ) from None
            if hashlib.md5(content).hexdigest() != digest:
                raise ConfigError(f"{url} is not the published file: its checksum differs.")
            path.write_bytes(content)
    return folder


def _read_idx(path: Path, dimensions: int) -> np.ndarray:
    """The file may be packed, as published, or unpacked, as torchvision keeps it."""
    packed = path.with_name(f"{path.name}.gz")
    try:
        content = path.read_bytes() if path.exists() else gzip.decompress(packed.read_bytes())
    except FileNotFoundError:
        raise ConfigError(f"{path.parent} has neither {packed.name} nor {path.name}.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"cannot read {packed}: {error}") from None
    start = 4 + 4 * dimensions
    shape = [int.from_bytes(content[offset : offset + 4]) for offset in range(4, start, 4)]
    if content[:4] != bytes([0, 0, 8, dimensions]) or len(content) != start + math.prod(shape):
        raise ConfigError(f"{path.name} in {path.parent} is cut short, or is no IDX file.")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


@cache
def _test_batches(folder: Path) -> list[tuple[torch.Tensor, torch.Tensor]]:
    images, labels = _tensors(*read(folder, "t10k"))
    return list(zip(images.split(500), labels.split(500), strict=True))


def _tensors(images: np.ndarray, labels: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    pixels = torch.tensor(images, dtype=torch.float32).unsqueeze(1)
    return pixels.sub_(MEAN).div_(DEVIATION), torch.tensor(labels, dtype=torch.int64)

"""Contractive compressors, named as in a fleet file: `sign`, `quant:4`, `topk:5%`, ..."""

import math
import re
from fractions import Fraction

from beer_flwr.core.compressors.base import Codec, Compressor, Payload
from beer_flwr.core.compressors.dense import Gsgd, Quantize, Sign, Uncompressed
from beer_flwr.core.compressors.lowrank import LowRank
from beer_flwr.core.compressors.sparse import RandomK, TopK, TopSign
from beer_flwr.core.layout import Layout
from beer_flwr.errors import ConfigError, suggestion

__all__ = [
    "LOWRANK",
    "Codec",
    "Compressor",
    "Payload",
    "make_codec",
    "make_compressor",
    "normal_name",
]

LOWRANK = "lowrank"

_PLAIN: dict[str, type[Uncompressed | Sign]] = {"none": Uncompressed, "sign": Sign}
_BY_WIDTH: dict[str, tuple[type[Quantize | Gsgd], range]] = {
    "quant": (Quantize, range(2, 17)),
    "gsgd": (Gsgd, range(1, 21)),
}
_BY_COUNT: dict[str, type[TopK | RandomK | TopSign]] = {
    "topk": TopK,
    "randk": RandomK,
    "topsign": TopSign,
}


def normal_name(name: str) -> str:
    """`name` in lower case and without spaces, or a ConfigError if it names no compressor."""
    name = "".join(name.lower().split())
    if name != LOWRANK:  # the run chooses its share
        make_codec(name, Layout.flat(1))
    return name


def make_codec(name: str, layout: Layout) -> Codec:
    kind, _, argument = name.partition(":")
    if kind != LOWRANK:
        return make_compressor(name, layout)
    first, dash, last = argument.rpartition("-")
    least, most = _share(f"{first.removesuffix('%')}%" if dash else last), _share(last)
    if least and most and least <= most:
        return LowRank(layout, float(least), float(most))
    raise ConfigError(
        f"{kind!r} takes the share of each update to keep, up to 100%, as in '{kind}:20%', "
        f"or the least and the most, as in '{kind}:15-50%', not {argument!r}."
    )


def make_compressor(name: str, layout: Layout) -> Compressor:
    """The compressor of that name. Its payloads have a fixed size, as a graph's links need."""
    kind, colon, argument = name.partition(":")
    if kind in _PLAIN:
        if colon:
            raise ConfigError(f"{kind!r} takes no argument. Write just {kind!r}.")
        return _PLAIN[kind](layout)
    if kind in _BY_WIDTH:
        quantizer, widths = _BY_WIDTH[kind]
        if argument not in map(str, widths):
            raise ConfigError(f"{name!r} needs {widths[0]} to {widths[-1]} bits, as in '{kind}:4'.")
        return quantizer(layout, int(argument))
    if kind in _BY_COUNT:
        count = _count(kind, argument, layout.block_count if kind == "topsign" else layout.size())
        return _BY_COUNT[kind](layout, count) if count else Uncompressed(layout)
    known = [*_PLAIN, *_BY_WIDTH, *_BY_COUNT, LOWRANK]
    raise ConfigError(f"{kind!r} is not a compressor. {suggestion(kind, known)}")


def _count(kind: str, argument: str, dimension: int) -> int:
    if re.fullmatch(r"[0-9]{1,18}", argument) and int(argument) > 0:
        return min(int(argument), dimension)
    if share := _share(argument):
        return math.ceil(share * dimension)
    raise ConfigError(
        f"{kind!r} needs a count from 1, as in '{kind}:3', or a share up to 100%, as in "
        f"'{kind}:5%', not {argument!r}."
    )


def _share(argument: str) -> Fraction | None:
    if not re.fullmatch(r"[0-9]{0,3}\.?[0-9]{1,12}%", argument):
        return None
    share = Fraction(argument[:-1]) / 100
    return share if 0 < share <= 1 else None

"""The golden vectors of `lowrank`, for generate-vectors.

Their parts are written out, since the encoder's choices depend on the BLAS.
"""

import itertools
from contextlib import suppress

import numpy as np

from beer_flwr.core import random
from beer_flwr.core.compressors.lowrank import LowRank, coder, parts, stream
from beer_flwr.core.layout import Layout, Tensor
from beer_flwr.errors import PayloadError

SEEDS = itertools.count(100)
# For the conformance task. One of its splits differs if the range coder's product is rounded to
# binary64, which happens about once in 300 million decisions. A search found it.
NEEDS_56_BITS = bytes.fromhex(
    "22f671a82554356c3011142b3df351e102902db099372744d9dfdcefcf27acdd7ac00fce8fc0ef06"
    "fa80855d23e2912f7753f6ca0e2a26f2c6d5b3868528f2420e299ba0c2a67d8c71a512fdfc477dfc"
    "cc33303aeabf308feffe3a6a5d4a3e0b0ac28469934af20fc09af8e76c"
)


def uniform(seed, count):
    return 2 * random.uniform(np.array(seed, np.uint64), count) - 1


def levels(shape, top, density=1):
    count = int(np.prod(shape))
    is_kept = np.abs(uniform(next(SEEDS), count)) < density
    return (np.rint(top * uniform(next(SEEDS), count)) * is_kept).astype(np.int16).reshape(shape)


def factors(short, long, gains, side=1, top=3, density=0.5):
    lines = (levels((len(gains), length), top, density) for length in (short, long))
    return parts.Factors(np.array(gains, np.int32), *lines, side)


def direct(count, gain, top=2, density=0.5):
    return parts.Direct(gain, levels(count, top, density))


def exponents(*counts, top=3):
    return parts.Exponents(*(levels(count, top) if count else None for count in counts))


def layout_of(shapes):
    return Layout(tuple(Tensor(str(i), shape) for i, shape in enumerate(shapes)))


def coded(shapes, *pairs):
    writer = coder.Writer()
    writing = stream.StreamCoder(writer)
    with suppress(PayloadError):  # an invalid payload ends at its fault
        for shape, pair in zip(parts.shapes_of(layout_of(shapes)), pairs, strict=True):
            writing.part(shape, parts.Part(*pair))
    return bytes(writer.finish().rstrip(b"\0") or b"\0")


def case(name, shapes, payloads, weights=(1.0,)):
    layout = layout_of(shapes)
    total = np.zeros(layout.size(), np.float32)
    try:
        LowRank(layout, 1).add_all(total, [np.frombuffer(p, np.uint8) for p in payloads], weights)
        result = total[-512:].tobytes().hex()
    except PayloadError:
        result = None
    head = {"name": name, "shapes": [list(shape) for shape in shapes]}
    return head | {
        "payloads": [p.hex() for p in payloads],
        "weights": list(weights),
        "total": result,
    }


def lowrank_vectors():
    single = {
        "nothing": ((3, 5), None, None),
        "direct-vector": ((40,), None, direct(40, -30)),
        "direct-runs": ((500,), None, direct(500, 3, density=0.02)),
        "direct-matrix-with-runs": ((60, 7), None, direct(420, -9, density=0.04)),
        "direct-column": ((30, 1), None, direct(30, 0, top=9)),
        "large-levels": ((4, 6), None, direct(24, -100, top=32767, density=1)),
        "wide-products": ((4, 21), factors(4, 21, [-70, -61]), None),
        "tall-products": ((21, 4), factors(4, 21, [-70, -75]), None),
        "square-of-full-rank": ((5, 5), factors(5, 5, [1, 2, 3, 4, 5]), None),
        "products-and-direct": ((6, 9), factors(6, 9, [-40]), direct(54, -45)),
        "filters": ((5, 4, 3, 3), factors(5, 36, [-50, -44, -41], side=3), None),
        "one-large-patch": ((196, 2), factors(2, 196, [-20, -20], side=14, density=0.1), None),
        "truncated-lines": ((3, 32), factors(3, 32, [7, -90, -1], side=4, top=32767), None),
        "products-of-zeros": ((3, 4), factors(3, 4, [5], density=0), None),
        "subnormal-scale": ((3, 8), factors(3, 8, [-1021], side=2), direct(24, -1023)),
        "overflow": ((9,), None, direct(9, 1023, top=5)),
        "gain-out-of-range": ((9,), None, direct(9, -1024)),
        "level-out-of-range": ((2,), None, parts.Direct(0, np.array([-32768, 0], np.int16))),
        "patches-do-not-fit": ((3, 10), factors(3, 10, [0], side=3), None),
        "patch-too-large": ((2, 65 * 65), factors(2, 65 * 65, [0], side=65), None),
        "square-products": ((6, 6), factors(6, 6, [-30]), None),  # its rows are the short side
        "long-stream": ((20, 25), None, direct(500, 0, top=300, density=1)),
        "units-of-a-vector": ((40,), None, direct(40, -30), exponents(0, 40)),
        "units-of-rows": ((21, 4), factors(4, 21, [-70]), direct(84, -9), exponents(21, 0)),
        "units-of-both": ((3, 32), factors(3, 32, [7, -1], side=4), None, exponents(3, 32, top=15)),
        "exponent-out-of-range": ((2,), None, None, (None, np.array([0, -16], np.int16))),
        "exact-tensor-not-finite": (
            (2,),
            None,
            None,
            exponents(),
            np.array([1, np.nan], np.float32),
        ),
    }
    for name, (shape, *pair) in single.items():
        yield case(name, [shape], [coded([shape], pair)])

    def member():
        filters = factors(4, 18, [-60, -58], side=3), direct(72, -50, density=0.1)
        return coded(
            model,
            (None, direct(1, -20, 9, 1)),
            filters,
            (None, None, exponents(), uniform(next(SEEDS), 4).astype(np.float32)),
            (factors(3, 20, [-66]), None, exponents(20, 3)),
        )

    model = [(), (4, 2, 3, 3), (0, 4), (4,), (20, 3)]
    exact = uniform(6, 137).astype("<f4").tobytes()
    yield case(
        "weighted-members", model, [member(), exact, member(), member()], [0.1, 1 / 3, 0.0, 2.7]
    )
    large, small = [(8,), (512, 512)], [(30,)]
    first = coded(large, (None, direct(8, 0)), (factors(512, 512, [-9], density=0.3), None))
    second, length = coded(small, (None, direct(30, 4))), len(first).to_bytes(4, "little")
    yield case("two-streams", large + small, [length + first + second])
    yield case("stream-cut-short", large + small, [length + first[:-1]])
    yield case("needs-all-56-bits", [(5,), (3, 40), (70,)], [NEEDS_56_BITS])
    yield case("no-values", [(0, 4)], [b"\0"])
    yield case("exact-but-not-finite", [(1,)], [np.float32("inf").tobytes()])
    yield case("empty", model, [b""])
    yield case("too-long", model, [exact + b"\0"])
    yield case("four-zero-bytes", model, [bytes(4)])
    yield case("bytes-left-over", model, [bytes(9)])
    yield case("number-too-long", model, [b"\xff" * 4])

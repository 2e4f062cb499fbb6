"""The order and the contexts in which a payload's parts are coded. The twin of codec.c."""

from collections.abc import Iterator, Sequence

import numpy as np

from beer_flwr.core.compressors.lowrank.coder import (
    CERTAIN,
    MAX_PREFIX,
    Coder,
    Context,
    Reader,
    Writer,
)
from beer_flwr.core.compressors.lowrank.parts import (
    GAIN_LIMIT,
    MAX_EXPONENT,
    MAX_LEVEL,
    MAX_PATCH,
    Direct,
    Exponents,
    Factors,
    Levels,
    Part,
    Shape,
)
from beer_flwr.core.layout import Array, Vector
from beer_flwr.errors import PayloadError

_FIRST_GAIN = -64
_DIRECT_OFFSET = 24  # a direct gain is about so far above those of products
_RUN = 16
_QUIET = 4096
_UNARY = 15
_CLASSES = 24


def write(shapes: Sequence[Shape], parts: Sequence[Part]) -> Array:
    writer = Writer()
    stream = StreamCoder(writer)
    for shape, part in zip(shapes, parts, strict=True):
        stream.part(shape, part)
    return np.frombuffer(writer.finish().rstrip(b"\0") or bytearray(1), np.uint8)


def read(shapes: Sequence[Shape], payload: Array) -> Iterator[Part]:
    reader = Reader(payload.tobytes())
    stream = StreamCoder(reader)
    for shape in shapes:
        yield stream.part(shape, Part())
    reader.finish()


def _prior(zeros: int, ones: int) -> Context:
    return Context(CERTAIN * zeros // (zeros + ones), 24)


def _class_of(x: int) -> int:
    """Two classes to an octave, from 2 on."""
    octave = (x | 2).bit_length() - 2
    return min(2 * octave + (x >> octave & 1), _CLASSES - 1)


class _LevelContexts:
    def __init__(self) -> None:
        means = [(2 + k % 2) << k // 2 for k in range(_CLASSES)]  # in units of 1/256
        self.run = [_prior(256, mean) for mean in means]
        self.above = [
            [_prior(192, mean + 4), _prior(384, mean + 16), _prior(384, mean + 16)]
            for mean in means
        ]
        self.sign = [Context(seen=32) for _ in range(3)]


class StreamCoder:
    """Writes or reads one stream's parts.

    Each method takes what to write, which a reader ignores, and returns what the stream holds.
    """

    def __init__(self, coder: Coder) -> None:
        self._coder = coder
        self._directions, self._coefficients, self._direct = (_LevelContexts() for _ in range(3))
        self._units = _LevelContexts()
        self._is_exact, self._has_exponents = Context(), [Context(), Context()]
        self._more, self._has_direct = [Context(), Context()], Context()
        self._patches, self._gains, self._escapes = (
            [Context() for _ in range(MAX_PREFIX)] for _ in range(3)
        )
        self._last_gain = _FIRST_GAIN

    def part(self, shape: Shape, part: Part) -> Part:
        if self._coder.bit(self._is_exact, part.exact is not None):
            return Part(exact=self._exact(shape, part.exact))
        exponents = Exponents(*map(self._exponents, self._has_exponents, shape, part.exponents))
        factors = self._factors(shape, part.factors)
        if not self._coder.bit(self._has_direct, part.direct is not None):
            return Part(factors, None, exponents)
        gain, levels = part.direct or (0, None)
        gain = self._gain(gain, _DIRECT_OFFSET)
        # No column of a vector comes twice, so one sum that stays zero serves for them all.
        sums = [0] * (shape.columns if shape.rows > 1 else 1)
        levels = self._levels(self._direct, levels, shape.size, sums)
        return Part(factors, Direct(gain, levels.reshape(shape)), exponents)

    def _exact(self, shape: Shape, given: Vector | None) -> Vector:
        words = [0] * shape.size if given is None else given.view(np.uint32).ravel().tolist()
        return np.array([self._coder.plain(32, word) for word in words], np.uint32).view(np.float32)

    def _exponents(self, flag: Context, count: int, given: Levels | None) -> Levels | None:
        if count == 1 or not self._coder.bit(flag, given is not None):
            return None
        exponents = self._levels(self._units, given, count, [0])
        if np.abs(exponents).max() > MAX_EXPONENT:
            raise PayloadError("a payload with an exponent out of range")
        return exponents

    def _factors(self, shape: Shape, given: Factors | None) -> Factors | None:
        shorter, longer = sorted(shape)
        rank, patch = (len(given.gains), given.patch) if given else (0, 1)
        gains, directions, coefficients = [], [], []
        for k in range(shape.max_rank):
            if not self._coder.bit(self._more[k > 0], k < rank):
                break
            if k == 0:
                short_sums, long_sums = [0] * shorter, [0] * longer
                patch = 1 + self._coder.number(self._patches, patch - 1)
                if patch > MAX_PATCH or longer % patch**2:
                    raise PayloadError("a payload whose patches do not fit its tensor")
            gains.append(self._gain(int(given.gains[k]) if given else 0))
            line = given.directions[k] if given else None
            directions.append(self._levels(self._directions, line, shorter, short_sums))
            line = given.coefficients[k] if given else None
            coefficients.append(self._levels(self._coefficients, line, longer, long_sums))
        if not gains:
            return None
        lines = np.array(directions), np.array(coefficients)
        return Factors(np.array(gains, np.int32), *lines, patch)

    def _gain(self, gain: int, offset: int = 0) -> int:
        change = gain - offset - self._last_gain
        number = self._coder.number(self._gains, ~change * 2 + 1 if change < 0 else change * 2)
        self._last_gain += ~(number // 2) if number % 2 else number // 2
        if abs(self._last_gain + offset) >= GAIN_LIMIT:
            raise PayloadError("a payload with a gain out of range")
        return self._last_gain + offset

    def _levels(
        self, contexts: _LevelContexts, given: Levels | None, count: int, sums: list[int]
    ) -> Levels:
        """Codes `count` levels. `sums` has the magnitudes of earlier lines in each column."""
        result = np.zeros(count, np.int16) if given is None else given
        levels, bit = result.ravel().data, self._coder.bit
        recent, usual = 1 << 15, (sums[0] + 3) << 8  # moving means of the sizes, and of `sums`
        i = last_sign = 0
        while i < count:
            size = 0
            if recent < _QUIET and count - i >= _RUN:
                last_sign, ahead = 0, levels[i : i + _RUN]
                if not bit(contexts.run[_class_of(recent >> 4)], any(ahead)):
                    recent -= recent >> 2
                    i += _RUN
                    continue
                i += self._coder.plain(4, next((j for j in range(_RUN) if ahead[j]), 0))
                size = 1
            level, column = levels[i], i % len(sums)
            here = sums[column] + 3
            usual += (here << 4) - (usual >> 4)
            above = contexts.above[_class_of((recent + 512) * ((here << 14) // usual) >> 14)]
            while size < _UNARY and bit(above[min(size, 2)], abs(level) > size):
                size += 1
            recent += (size << 12) - (recent >> 4)
            if size:
                if len(sums) > 1:
                    sums[column] = min(sums[column] + size, 60000)
                if size == _UNARY:
                    size += self._coder.number(self._escapes, abs(level) - _UNARY)
                if size > MAX_LEVEL:
                    raise PayloadError("a payload with a level out of range")
                negative = bit(contexts.sign[last_sign], level < 0)
                levels[i], last_sign = (-size, 2) if negative else (size, 1)
            else:
                last_sign = 0
            i += 1
        return result

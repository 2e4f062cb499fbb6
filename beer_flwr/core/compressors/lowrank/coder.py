"""An adaptive binary range coder. The compiled twin is in codec.c.

Writer and reader have the same methods, so that one description of a stream serves both. Each
takes what to write, which a reader ignores, and returns what the stream holds.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from beer_flwr.errors import PayloadError

CERTAIN = 1 << 24
MAX_PREFIX = 16
_WORD = 0xFFFFFFFF


@dataclass(slots=True)
class Context:
    """The chance of a 0, out of `CERTAIN`. The more it has seen, the less a bit moves it."""

    zero: int = CERTAIN // 2
    seen: int = 4


class Coder(ABC):
    def __init__(self) -> None:
        self._low, self._high = 0, _WORD

    def bit(self, context: Context, bit: bool) -> bool:
        bit = self._code(context.zero, bit)
        shift = context.seen.bit_length() - 1
        if bit:
            context.zero -= context.zero >> shift
        else:
            context.zero += (CERTAIN - context.zero) >> shift
        context.seen += context.seen < 256
        return bit

    def plain(self, count: int, number: int) -> int:
        """The lowest `count` bits, each as likely 0 as 1."""
        result = 0
        for place in reversed(range(count)):
            result = 2 * result + self._code(CERTAIN // 2, bool(number >> place & 1))
        return result

    def number(self, prefix: list[Context], number: int) -> int:
        """An Exp-Golomb code of order 2, whose prefix adapts."""
        for width, context in enumerate(prefix, 2):
            if not self.bit(context, (number + 4) >> (width + 1) != 0):
                return (1 << width) + self.plain(width, number + 4) - 4
        raise PayloadError("a payload with a number that is too long")

    def _code(self, zero: int, bit: bool) -> bool:
        low, high = self._low, self._high
        split = low + ((high - low) * zero >> 24)
        bit = self._decide(split, bit)
        low, high = (split + 1, high) if bit else (low, split)
        while low >> 24 == high >> 24:
            self._shift(low >> 24)
            low, high = low << 8 & _WORD, (high << 8 & _WORD) | 255
        self._low, self._high = low, high
        return bit

    @abstractmethod
    def _decide(self, split: int, bit: bool) -> bool: ...

    @abstractmethod
    def _shift(self, byte: int) -> None: ...


class Writer(Coder):
    def __init__(self) -> None:
        super().__init__()
        self._bytes = bytearray()

    def finish(self) -> bytearray:
        """A reader supplies zeros after the end, so one byte names a value in the last range."""
        self._bytes.append(self._high >> 24 if self._low else 0)
        return self._bytes

    def _decide(self, split: int, bit: bool) -> bool:
        return bit

    def _shift(self, byte: int) -> None:
        self._bytes.append(byte)


class Reader(Coder):
    def __init__(self, content: bytes) -> None:
        super().__init__()
        self._content, self._at = content, 4
        self._value = int.from_bytes(content[:4].ljust(4, b"\0"))

    def finish(self) -> None:
        if self._at < len(self._content):
            raise PayloadError("a payload with bytes left over")

    def _decide(self, split: int, bit: bool) -> bool:
        return self._value > split

    def _shift(self, byte: int) -> None:
        following = self._content[self._at] if self._at < len(self._content) else 0
        self._value = (self._value << 8 & _WORD) | following
        self._at += 1

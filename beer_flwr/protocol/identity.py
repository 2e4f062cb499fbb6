"""Who is at the other end of a stream, and whether the roster lets them in."""

from dataclasses import dataclass
from typing import Literal

from beer_flwr.errors import BeerError
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import printable

Role = Literal["node", "relay", "admin"]


class Refuse(BeerError):
    """Ends a stream or a call, and tells the other end why."""

    def __init__(self, code: "pb.Refusal.Code.ValueType", reason: str) -> None:
        super().__init__(reason)
        self.refusal = pb.Refusal(code=code, reason=reason)


def violation(what: object) -> Refuse:
    return Refuse(pb.Refusal.CODE_VIOLATION, f"it sent {what}")


def dns_name(name: str, role: Role) -> str:
    """The one name in a certificate."""
    return f"{name}.{role}.beer"


@dataclass(frozen=True)
class Identity:
    dns_name: str
    fingerprint: str | None  # None on a plaintext connection, where a name is only claimed

    @property
    def name(self) -> str:
        return printable(self.dns_name.rsplit(".", 2)[0])

    def require(self, role: Role, plan: pb.Plan) -> None:
        listed = plan.roster.get(self.dns_name)
        if listed is None or self.fingerprint not in (listed, None):
            raise Refuse(
                pb.Refusal.CODE_IDENTITY,
                f"the certificate of {self.name!r} is not on the roster: it was revoked, "
                "or it is new and `beer apply` has not run yet.",
            )
        if self.dns_name != dns_name(self.name, role):
            raise Refuse(
                pb.Refusal.CODE_IDENTITY,
                f"this takes a certificate of the role {role!r}, not that of {self.dns_name}.",
            )

"""Who is at the other end of a stream, and whether the roster lets them in."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Literal, ParamSpec, TypeVar

from beer_flwr.errors import BeerError, PayloadError
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import printable

Role = Literal["node", "relay", "admin"]

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Refuse(BeerError):
    """Ends a stream or a call, and tells the other end why."""

    def __init__(self, code: "pb.Refusal.Code.ValueType", reason: str) -> None:
        super().__init__(reason)
        self.refusal = pb.Refusal(code=code, reason=reason)


def violation(what: object) -> Refuse:
    return Refuse(pb.Refusal.CODE_VIOLATION, f"it sent {what}")


def blaming_the_sender(handle: Callable[_P, _T]) -> Callable[_P, _T]:
    """Has a frame's handler turn a PayloadError into a refusal of whoever sent the frame."""

    @wraps(handle)
    def blaming(*arguments: _P.args, **options: _P.kwargs) -> _T:
        try:
            return handle(*arguments, **options)
        except PayloadError as error:
            raise violation(error) from None

    return blaming


def duplicate(name: str) -> Refuse:
    reason = f"another process is connected as {name}. Run each bundle once."
    return Refuse(pb.Refusal.CODE_DUPLICATE, reason)


def dns_name(name: str, role: Role) -> str:
    """The first name in a party's certificate, by which the roster lists that party."""
    return f"{name}.{role}.beer"


def server_names(relay: pb.RelayAddress) -> list[str]:
    """The names in a relay's certificate. Callers ask for the last, which old keys lack."""
    name = dns_name(relay.name, "relay")
    return [name, *(f"key-{revision}.{name}" for revision in relay.renewals)]


def coordinator_of(plan: pb.Plan) -> str:
    return plan.coordinator or plan.relays[0].name


@dataclass(frozen=True)
class Identity:
    """The party that a certificate shows at the other end of a stream."""

    dns_name: str
    fingerprint: str | None  # None on a plaintext connection, where a name is only claimed
    issued: int = 0  # The first plan that listed it had this revision.

    @property
    def name(self) -> str:
        return printable(self.dns_name.rsplit(".", 2)[0])

    def has_role(self, role: Role) -> bool:
        return self.dns_name == dns_name(self.name, role)

    def require(self, role: Role, plan: pb.Plan) -> None:
        """Raises Refuse unless the plan's roster has this party, in that role."""
        listed = plan.roster.get(self.dns_name)
        if listed is None or self.fingerprint not in (listed, None):
            what = f"the certificate of {self.name!r} is not on the roster"
            if self.issued > plan.revision:
                raise Refuse(pb.Refusal.CODE_UNAVAILABLE, f"{what} until `beer apply` has run.")
            raise Refuse(pb.Refusal.CODE_IDENTITY, f"{what}: it was revoked.")
        if not self.has_role(role):
            raise Refuse(
                pb.Refusal.CODE_IDENTITY,
                f"this takes a certificate of the role {role!r}, not that of {self.dns_name}.",
            )

    def refusal(self, role: Role, plan: pb.Plan) -> pb.Refusal | None:
        try:
            self.require(role, plan)
        except Refuse as error:
            return error.refusal
        return None

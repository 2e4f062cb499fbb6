"""A plan under the admin's signature, and proofs of its parts for nodes that lack the whole.

The signature is on a charter of a few hundred bytes. That holds the plan's digest, and the root of
a Merkle tree over what the plan says of each node. So a node checks a neighbour with one path.
"""

from collections import defaultdict

from beer_flwr.errors import PayloadError
from beer_flwr.protocol.identity import dns_name
from beer_flwr.protocol.log_keys import LogKeys
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import sha256
from beer_flwr.wire.seal import KEY_BYTES
from beer_flwr.wire.signatures import (
    PublicKey,
    Purpose,
    SigningKey,
    certified_key,
    decode_key,
    is_signed,
    sign,
)

_LEAF, _BRANCH = b"\0", b"\1"
_NO_SIBLING = bytes(32)
_WRAPPING_KEY_BYTES = 32


class Roll:
    """The Merkle tree of a plan. Node `i` has leaf `2i` for its key, and `2i + 1` for its links."""

    def __init__(self, plan: pb.Plan) -> None:
        neighbours = defaultdict(list)
        for edge in () if is_complete(plan) else plan.edges:
            neighbours[edge.a].append(plan.nodes[edge.b])
            neighbours[edge.b].append(plan.nodes[edge.a])
        self._index = {name: index for index, name in enumerate(plan.nodes)}
        self._entries, allowed = [], set(plan.aggregators)
        for index, name in enumerate(plan.nodes):
            key = plan.keys[index] if plan.keys else b""
            fingerprint = b"" if key else bytes.fromhex(plan.roster[dns_name(name, "node")])
            barred = bool(allowed) and name not in allowed
            own = pb.Entry(name=name, key=key, fingerprint=fingerprint, may_not_aggregate=barred)
            self._entries += [
                own.SerializeToString(),
                pb.Entry(name=name, neighbours=sorted(neighbours[index])).SerializeToString(),
            ]
        self._levels = [[sha256([_LEAF, entry]) for entry in self._entries]]
        while len(level := self._levels[-1]) > 1:
            level += [_NO_SIBLING] * (len(level) % 2)
            self._levels.append(
                [sha256([_BRANCH, *level[i : i + 2]]) for i in range(0, len(level), 2)]
            )
        self.root = level[0]

    def __contains__(self, name: str) -> bool:
        return name in self._index

    def log_key(self, name: str, signed: pb.SignedPlan) -> bytes:
        """The plan's key to the log, wrapped for the named node."""
        return signed.log_keys[KEY_BYTES * self._index[name] :][:KEY_BYTES]

    def signer(self, name: str, credentials: pb.Credentials) -> PublicKey:
        """The named node's signing key. Raises PayloadError unless that signed the credentials."""
        return signer_of(pb.Entry.FromString(self._entries[2 * self._index[name]]), credentials)

    def key_proof(self, name: str) -> pb.Proof:
        return self._proof(2 * self._index[name])

    def links_proof(self, name: str) -> pb.Proof:
        return self._proof(2 * self._index[name] + 1)

    def vouch(self, name: str, credentials: pb.Credentials) -> pb.Credentials | None:
        """The part of a node's credentials that its neighbours need, or None if they are false."""
        if name not in self._index:
            return None
        entry = pb.Entry.FromString(self._entries[2 * self._index[name]])
        try:
            signer_of(entry, credentials)
        except PayloadError:
            return None
        return pb.Credentials(
            wrapping_key=credentials.wrapping_key,
            signature=credentials.signature,
            certificate=b"" if entry.key else credentials.certificate,
        )

    def _proof(self, index: int) -> pb.Proof:
        path = [level[index >> depth ^ 1] for depth, level in enumerate(self._levels[:-1])]
        return pb.Proof(entry=self._entries[index], index=index, path=path)


def is_complete(plan: pb.Plan) -> bool:
    return not plan.edges or 2 * len(plan.edges) == len(plan.nodes) * (len(plan.nodes) - 1)


def sign_plan(plan: pb.Plan, authority: SigningKey) -> pb.SignedPlan:
    encoded = plan.SerializeToString(deterministic=True)
    keys = LogKeys.issue(authority, plan.run, plan.revision)
    wrapped = keys.wrap(authority, plan)
    charter = pb.Charter(
        revision=plan.revision,
        run=plan.run,
        task_digest=plan.task_digest,
        plan_digest=sha256([encoded]),
        root=Roll(plan).root,
        complete=is_complete(plan),
        bridge=plan.bridge,
        relays=plan.relays,
        admin_key=plan.admin_key,
        trainings=plan.trainings,
        start=plan.start if plan.HasField("start") else None,
        log_keys_digest=sha256([wrapped]),
        log_key_check=keys.check,
    ).SerializeToString()
    signature = sign(authority, Purpose.PLAN, charter)
    return pb.SignedPlan(charter=charter, signature=signature, plan=encoded, log_keys=wrapped)


def open_charter(signed: pb.SignedPlan, authority: PublicKey) -> pb.Charter:
    if not is_signed(authority, Purpose.PLAN, signed.charter, signed.signature):
        raise PayloadError("a plan that the fleet's admin has not signed")
    charter = pb.Charter.FromString(signed.charter)
    has_its_keys = charter.log_keys_digest in (b"", sha256([signed.log_keys]))
    if signed.plan and not (sha256([signed.plan]) == charter.plan_digest and has_its_keys):
        raise PayloadError("a plan that was changed after the admin signed it")
    return charter


def open_plan(signed: pb.SignedPlan, authority: PublicKey) -> pb.Plan:
    open_charter(signed, authority)
    if not signed.plan:
        raise PayloadError("a charter without its plan")
    return pb.Plan.FromString(signed.plan)


def proven_entry(proof: pb.Proof, charter: pb.Charter) -> pb.Entry:
    """The entry that a proof shows to be in the plan. Raises PayloadError if it is not."""
    digest = sha256([_LEAF, proof.entry])
    for depth, sibling in enumerate(proof.path):
        pair = (sibling, digest) if proof.index >> depth & 1 else (digest, sibling)
        digest = sha256([_BRANCH, *pair])
    if digest != charter.root or any(len(sibling) != len(digest) for sibling in proof.path):
        raise PayloadError("a node or link that is not in the signed plan")
    return pb.Entry.FromString(proof.entry)


def export_signer(head: pb.Export, plan: pb.Plan) -> PublicKey:
    """The key of the export's node, if its certificate is on the roster."""
    fingerprint = plan.roster.get(dns_name(head.name, "node"), "")
    return certified_key(head.certificate, bytes.fromhex(fingerprint))


def signer_of(entry: pb.Entry, credentials: pb.Credentials) -> PublicKey:
    """The entry's key, if that has signed the credentials."""
    if entry.key:
        key = decode_key(entry.key)
    else:
        key = certified_key(credentials.certificate, entry.fingerprint)
    wrapping_key = credentials.wrapping_key
    if len(wrapping_key) != _WRAPPING_KEY_BYTES or not is_signed(
        key, Purpose.WRAPPING_KEY, wrapping_key, credentials.signature
    ):
        raise PayloadError(f"a wrapping key that {entry.name} has not signed")
    return key

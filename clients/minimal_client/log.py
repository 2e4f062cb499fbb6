"""Following the mesh's log: section 1.9. `Mesh` does the arithmetic."""

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.ec import ECDH
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from google.protobuf.message import DecodeError
from seal import unseal
from trust import is_signed, point, proven, sha256
from wire import Violation, pb, split


def cut(data):
    return sha256(data)[:16]


def order(position):
    return position.term, position.round


def require(condition):
    if not condition:
        raise Violation("something that does not belong in the log")


def unwrap(wrapped, trust, signer):  # H1
    """The log key of the node's newest plan, or None if this is not it."""
    charter, secret = trust.charter, signer.exchange(ECDH(), trust.authority)
    mask = cut(b"beer log wrap" + secret + charter.revision.to_bytes(8) + charter.run.encode())
    key = bytes(a ^ b for a, b in zip(wrapped, mask, strict=False))
    return key if sha256(b"beer log check" + key) == charter.log_key_check else None


class Log:
    def __init__(self, node, mesh):
        self.node, self.mesh, self.view = node, mesh, pb.View()
        self.first_key = self.key(0)
        self.position = pb.Position(hash=self.digest(), round=node.round)
        self.leader = self.least = None  # `least` is set while the node is astray
        self.is_checked = False  # its model is known to be the leader's
        self.tip, self.failure, self.pieces = pb.Tip(), None, {}

    def key(self, revision):
        key, charter = self.node.log_key, self.node.trust.charter
        require(key)
        for _ in range(charter.revision - revision):
            key = cut(key)
        return key

    def mark(self, data):
        return cut(self.first_key + cut(data))

    def digest(self):
        marks = (self.mark(values.tobytes()) for values in self.mesh.pieces(self.node.x).values())
        return sha256(self.node.round.to_bytes(8) + b"".join(marks))

    @property
    def following(self):  # H8
        advice = self.tip.advice
        if advice == pb.Tip.ADVICE_ENTRIES and order(self.position) >= order(self.tip.head):
            return self.failure or "CAUGHT_UP"
        waits = {pb.Tip.ADVICE_WAIT: "AHEAD", pb.Tip.ADVICE_NONE: "NEEDS_SNAPSHOT"}
        return self.failure or waits.get(advice, "BEHIND")

    @property
    def expects_more(self):  # H9
        if self.tip.advice == pb.Tip.ADVICE_ENTRIES and not self.failure:
            head = self.tip.head
            return order(self.position) <= order(head) and self.position.hash != head.hash
        return self.following == "BEHIND"

    @property
    def is_at_the_end(self):  # H9
        position, view = self.position, self.node.view
        is_last = self.is_checked and position.round >= self.mesh.recipe.rounds
        if view.ended:
            return is_last and position.round >= view.recipe.rounds
        return is_last and position.term == view.era

    def on_view(self, anew):  # H2, H8, H9
        view, old, self.view = self.node.view, self.view, self.node.view
        if (
            anew
            or not old.run
            or view.ended > old.ended
            or (self.failure == "INVALID" and view.era != old.era)
        ):
            self.follow()
        self.finish()

    def finish(self):
        if self.is_at_the_end and not self.node.final:
            self.node.save()

    def follow(self):  # H2, H6
        self.tip, self.failure = pb.Tip(), None
        self.send(
            follow=pb.Follow(position=None if self.least else self.position, least=self.least)
        )

    def send(self, **kind):
        self.node.outbox.put(pb.NodeFrame(log=pb.LogFrame(**kind)))

    def on_frame(self, frame):
        kind = frame.WhichOneof("kind")
        if kind == "tip":
            self.tip, self.failure = frame.tip, None
            if frame.tip.advice == pb.Tip.ADVICE_SNAPSHOT:  # H7
                self.send(fetch=pb.Fetch(ticket=frame.tip.ticket, all=True))
        expected = {pb.Tip.ADVICE_ENTRIES: "entry", pb.Tip.ADVICE_SNAPSHOT: "snapshot"}
        if kind == expected.get(self.tip.advice) and not self.failure:
            try:
                if data := self.collect(kind, getattr(frame, kind)):
                    getattr(self, f"on_{kind}")(data)
            except (Violation, DecodeError, InvalidTag):
                self.failure = "INVALID" if kind == "entry" else "NEEDS_SNAPSHOT"
            self.finish()

    def collect(self, kind, chunk):
        """The whole entry or snapshot, once this chunk ends it."""
        if not chunk.offset:
            self.pieces[kind] = chunk.size, bytearray()
        size, data = self.pieces.get(kind, (0, b""))
        if chunk.offset != len(data):
            return None
        data += chunk.data
        return bytes(data) if len(data) >= size else None

    def leader_of(self, opening):  # H4
        trust = self.node.trust
        charter = trust.open(opening.plan)
        require(charter and charter.run == trust.charter.run)
        require(charter.revision == opening.term >> 32 <= trust.charter.revision)
        entry = proven(opening.proof, charter)
        require(entry and entry.key and not entry.may_not_aggregate)
        return point(entry.key)

    def on_entry(self, data):
        entry, old = pb.LogEntry.FromString(data[:-64]), self.position
        opening = entry.opening if entry.HasField("opening") else None
        if opening:  # H3
            is_recent = opening.term >> 32 >= old.term >> 32
            links = opening.previous == old.hash and is_recent and not entry.sealed
        else:
            links = old.term and entry.follows == old.hash[:4]
        if self.least or not links or entry.round != old.round + bool(entry.sealed):
            return
        leader, term = (
            (self.leader_of(opening), opening.term) if opening else (self.leader, old.term)
        )
        new = pb.Position(hash=sha256(old.hash + data[:-64]), term=term, round=entry.round)
        require(is_signed(leader, b"beer entry\0" + new.hash, data[-64:]))
        if opening:  # H5
            self.mesh.enter(opening)
        elif entry.sealed:
            header, body = unseal(cut(self.key(term >> 32) + old.hash), entry.sealed, 0)
            require(header and header.HasField("sum") and header.sizes[:1] == [0])
            self.mesh.advance(header.sum, split(header, body)[1:])
        self.position, self.leader, self.node.final = new, leader, False
        self.is_checked = bool(entry.digest) and entry.digest == self.digest()
        if entry.digest and not self.is_checked:  # H6
            self.least = new
            self.follow()

    def on_snapshot(self, data):  # H7
        end = 4 + int.from_bytes(data[:4])
        manifest = pb.Manifest.FromString(data[4:end])
        position, leader = manifest.position, self.leader_of(manifest.opening)
        require(is_signed(leader, b"beer snapshot\0" + data[4:end], data[end : end + 64]))
        require(position.term == manifest.opening.term)
        require(position.term >> 32 >= self.position.term >> 32)
        require(not self.least or order(position) >= order(self.least))
        require(all(part.size for part in manifest.parts))  # It can use only a whole one.
        cipher, parts, at = AESGCM(cut(self.key(position.term >> 32) + manifest.salt)), {}, end + 64
        for number, part in enumerate(manifest.parts):
            parts[part.name] = cipher.decrypt(number.to_bytes(12), data[at : at + part.size], b"")
            require(self.mark(parts[part.name]) == part.mark)
            at += part.size
        self.mesh.restore(manifest, parts)
        self.node.final = False
        self.position, self.leader, self.least, self.is_checked = position, leader, None, True
        self.follow()

"""`beer relay` with one fault. Its arguments are the fault and the bundle."""

from beer_flwr.core.step.settings import Preferences
from beer_flwr.net.pipe import Pipe
from beer_flwr.protocol import charter
from beer_flwr.protocol.charter import Roll
from beer_flwr.protocol.connections import NodeConnection
from beer_flwr.protocol.coordinator import graph_coordinator, steering, wiring
from beer_flwr.protocol.coordinator.attendance import Attendance
from beer_flwr.protocol.coordinator.coordinator import Coordinator
from beer_flwr.protocol.coordinator.leadership import Leadership
from beer_flwr.protocol.identity import Identity, dns_name
from beer_flwr.protocol.log.entries import LogEntry
from beer_flwr.protocol.log.store import LogStore
from beer_flwr.protocol.relay import relay
from beer_flwr.protocol.relay.directory import Directory
from beer_flwr.protocol.relay.forwarder import Forwarder
from beer_flwr.protocol.relay.log_service import LogService
from beer_flwr.protocol.relay.relay import Relay
from tests.conformance.faults import Faults

replaces = Faults()


@replaces(Relay, "admit_node")
def trusts_a_claimed_name(right, self, stream, identity, frame, now):
    return right(self, stream, Identity(dns_name(frame.hello.name, "node"), None), frame, now)


@replaces(Identity, "require")
def ignores_fingerprints(right, self, role, plan):
    right(Identity(self.dns_name, None), role, plan)


@replaces(Identity, "require")
def takes_a_node_for_the_admin(right, self, role, plan):
    if role != "admin":
        right(self, role, plan)


@replaces(Relay, "admit_node")
def lets_a_second_process_take_over(right, self, stream, identity, frame, now):
    if old := self.nodes.get(identity.name):
        self.drop_node(old, now)
    return right(self, stream, identity, frame, now)


@replaces(relay, "_common_version")
def speaks_any_version(right, offered):
    return 3


@replaces(Directory, "far_end")
def forwards_to_a_non_neighbour(right, self, link, name):
    return right(self, link, name) or self.ends[link][1]


@replaces(Forwarder, "_deliver")
def delivers_twice(right, self, chunk, routes):
    return right(self, chunk, routes) + right(self, chunk, routes)


@replaces(Directory, "__init__")
def forwards_any_size(right, self, membership):
    right(self, membership)
    self.most_bytes *= 2


@replaces(NodeConnection, "follow")
def forwards_a_gap(right, self, chunk):
    if not chunk.offset:
        right(self, chunk)


@replaces(Directory, "view")
def rounds_weights(right, self, *arguments):
    view = right(self, *arguments)
    for neighbour in view.neighbours:
        neighbour.weight = round(neighbour.weight, 1)
    return view


@replaces(Attendance, "still_seconds")
def takes_a_late_report_for_a_stall(right, self, member, now):
    return now - self.moved_at


@replaces(Pipe, "_take_frames")
def batches_for_everyone(right, self):
    self.batches = True
    return right(self)


@replaces(Attendance, "has_finished")
def ignores_the_era_of_a_report(right, self, member, era):
    return right(self, member, self.report.era if self.report else era)


@replaces(wiring, "spanning_tree")
def leaves_a_member_out_of_the_tree(right, links):
    return dict([*right(links).items()][:-1])


@replaces(Preferences, "of_fleet")
def takes_the_first_nodes_preferences(right, nodes):
    return nodes[0]


@replaces(NodeConnection, "follow")
def passes_on_a_missing_serial(right, self, chunk):
    serial = chunk.serial
    right(self, chunk)
    chunk.serial = serial


@replaces(Relay, "admit_node")
def sends_large_frames_to_everyone(right, self, stream, identity, frame, now):
    node = right(self, stream, identity, frame, now)
    node.small_frames = False
    return node


@replaces(Identity, "require")
def turns_an_early_certificate_away(right, self, role, plan):
    right(Identity(self.dns_name, self.fingerprint), role, plan)


@replaces(Roll, "vouch")
def takes_any_credentials(right, self, name, credentials):
    return credentials


@replaces(Relay, "_send_plan")
def introduces_only_under_the_first_plan(right, self, node):
    introduced = set(node.introduced)
    right(self, node)
    node.introduced |= introduced


@replaces(Relay, "_send_plan")
def sends_only_the_first_plan(right, self, node):
    if not node.introduced:
        right(self, node)


@replaces(Relay, "_hear_plan")
def adopts_an_older_plan(right, self, signed, sender, now):
    self.adopt_plan(signed, now)


@replaces(charter, "is_signed")
def checks_no_signature_of_a_plan(right, key, purpose, *more):
    return purpose.name == "PLAN" or right(key, purpose, *more)


@replaces(Coordinator, "heard_of")
def goes_on_under_a_lost_plan(right, self, revision):
    pass


@replaces(graph_coordinator, "steer")
def reschedules_on_any_report(right, plan, new, wanted, reports, paused):
    for report in reports:
        if report and report.round:
            report.version = paused
    right(plan, new, wanted, reports, paused)


@replaces(steering, "asks_for_more")
def reopens_a_run_for_any_change(right, plan, membership):
    return True


@replaces(Relay, "from_peer")
def obeys_a_former_coordinator(right, self, peer, frame, now):
    if frame.HasField("membership"):
        self._adopt_membership(frame.membership)
    return right(self, peer, frame, now)


@replaces(Relay, "_coordinate")
def keeps_the_epoch_when_promoted(right, self, now):
    self._draw_epoch = lambda: self.state.membership.epoch
    right(self, now)


@replaces(LogService, "_is_leader")
def lets_any_node_write(right, self, node):
    if right(self, node):
        self.leaders_key = node.signer
    node.signer = getattr(self, "leaders_key", node.signer)
    return True


@replaces(LogEntry, "require_signed")
def checks_no_signature_of_an_entry(right, self, position, leader):
    pass


@replaces(LogStore, "_load")
def forgets_its_log(right, self):
    self.clear(self.run)


@replaces(Leadership, "joining")
def admits_a_node_that_is_behind(right, self, present):
    return set(present)


@replaces(Leadership, "_candidates")
def lets_any_node_aggregate(right, self, names):
    return sorted(names)


if __name__ == "__main__":
    replaces.run("relay")

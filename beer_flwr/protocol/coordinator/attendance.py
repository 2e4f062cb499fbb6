"""What the coordinator knows of one node's process. None of it is stored."""

from dataclasses import dataclass, field

from beer_flwr.core.layout import Layout
from beer_flwr.core.step.settings import Preferences
from beer_flwr.wire import beer_pb2 as pb


@dataclass
class Attendance:
    session: int
    heard_at: float
    moved_at: float  # A report last showed progress at this time.
    layout: Layout | None = None
    preferences: Preferences = field(default_factory=Preferences)
    credentials: pb.Credentials = field(default_factory=pb.Credentials)
    relays: set[str] = field(default_factory=set)  # A failover makes them two for a moment.
    report: pb.Report = field(default_factory=pb.Report)  # It is empty until the first comes.
    reported: bool = False  # An eviction clears this, so that a dead process is not let back in.
    never_aggregates: bool = False
    arrived_at: float = 0
    left_at: float = 0  # It last lost a stream at this time.
    admitted_at: float = 0
    restored: bool = False  # Only the stored membership knows it, so it may have a round.

    @property
    def can_join(self) -> bool:
        """Whether it may be admitted. One that still computes would hold up the fleet."""
        computing = self.report.activity == pb.Report.ACTIVITY_COMPUTING
        return bool(self.relays) and self.reported and not computing

    def take(self, report: pb.Report, now: float) -> bool:
        """Notes a report, and returns whether that may change the membership."""
        old, could_join = self.report, self.can_join
        self.report, self.reported, self.heard_at = report, True, now
        if _progress(report) != _progress(old):
            self.moved_at = now
        joining = not report.has_round and (self.can_join, report.round) != (could_join, old.round)
        return joining or _standing(report) != _standing(old) or not report.incarnation

    def report_as(self, member: pb.Member) -> pb.Report | None:
        """The node's last report, if that speaks of this very admission."""
        return self.report if self.report.incarnation == member.incarnation else None

    def may_have_round(self, member: pb.Member) -> bool:
        report = self.report_as(member)
        return report.has_round if report else member.seed or self.restored

    def is_busy(self, member: pb.Member) -> bool:
        """Whether it computes, or has not even reported since it was admitted."""
        return not self.report_as(member) or self.report.activity == pb.Report.ACTIVITY_COMPUTING

    def has_finished(self, member: pb.Member, era: int) -> bool:
        report = self.report_as(member)
        return bool(report and (report.activity, report.era) == (pb.Report.ACTIVITY_FINISHED, era))

    def still_seconds(self, member: pb.Member, now: float) -> float:
        """For how long the node has made no progress.

        That counts up to its last report, since on a slow link the next may wait behind an upload.
        """
        return (self.heard_at if self.report_as(member) else now) - self.moved_at


def _progress(report: pb.Report) -> object:
    """A change in these shows that the node is not stalled."""
    return (
        report.incarnation,
        report.round,
        report.activity,
        report.evaluating,
        report.bytes_sent,
        report.bytes_received,
    )


def _standing(report: pb.Report) -> object:
    """A change in these may call for a new membership."""
    finished = report.activity == pb.Report.ACTIVITY_FINISHED and report.era
    return report.incarnation, report.version, report.has_round, finished, report.following

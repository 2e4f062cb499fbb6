"""`beer client` with one fault in its aggregator. Its arguments are the fault and the bundle."""

from beer_flwr.core.step.aggregation import Aggregator
from beer_flwr.core.step.clipping import Typical
from beer_flwr.protocol.node.mesh.summing import Summing
from beer_flwr.protocol.node.mesh.tree_links import TreeLinks
from tests.conformance.faults import Faults

replaces = Faults()


@replaces(Aggregator, "sum")
def drops_its_backlog(right, self, *arguments, **options):
    self.E = None
    return right(self, *arguments, **options)


@replaces(Aggregator, "sum")
def forgets_the_weight_of_a_late_child(right, self, round_, inputs, absent_weight, **options):
    return right(self, round_, inputs, 0, **options)


@replaces(Aggregator, "take_back")
def loses_an_unlogged_sum(right, self, total):
    pass


@replaces(Typical, "kept")
def clips_nothing(right, self, *arguments):
    return 1.0


@replaces(Summing, "inputs")
def sorts_names_by_locale(right, self):
    return dict(sorted(right(self).items(), key=lambda item: item[0].lower()))


@replaces(Summing, "awaited")
def waits_only_for_half(right, self, round_):
    lacking = right(self, round_)
    return lacking if 2 * len(lacking) > len(self.present) else []


@replaces(TreeLinks, "send_receipts")
def sums_a_duplicate(right, self, names):
    right(self, names)
    for name in names:
        self.summing.children[name].serial = 0


if __name__ == "__main__":
    replaces.run("client")

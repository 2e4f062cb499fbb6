"""Steps that wait for the views that a relay hands out."""

from functools import partial

from beer_flwr.conformance.relay.steps.chunks import ChunkSteps
from beer_flwr.conformance.relay.watch import Node
from beer_flwr.conformance.script import QUIET_SECONDS, describe, matches, require, show
from beer_flwr.wire import beer_pb2 as pb


class ViewSteps(ChunkSteps):
    def do_mark(self) -> None:
        """`incarnation`, `links`, `era` and `epoch` are now `same` or `new` against these views."""
        for node in self.nodes.values():
            node.marked = node.view

    async def do_expect_view(self, *labels: str, **wanted: str) -> None:
        for node in map(self.nodes.__getitem__, labels):
            await self.until(
                partial(_has_view, node, wanted),
                f"a View for {node.label} {show(wanted)}".strip(),
                partial(_seen_view, node, wanted),
                allow=min(5, self.plan.grace_seconds),
            )

    async def do_hold(self, *labels: str, seconds: float = QUIET_SECONDS, **wanted: str) -> None:
        """For a while these views must stay so, and no chunk must come that is not owed."""
        await self.do_expect_view(*labels, **wanted)
        nodes = [self.nodes[label] for label in labels]
        await self.within(seconds, lambda: not all(_has_view(n, wanted) for n in nodes))
        for node in nodes:
            expected = f"the View of {node.label} to keep {show(wanted)}"
            require(_has_view(node, wanted), None, expected, _seen_view(node, wanted))

    async def do_expect_recipe(self, label: str, **wanted: str) -> None:
        await self.do_expect_view(label, member="true")
        message = self.nodes[label].view.recipe
        phases = ",".join(f"{each.after}:{each.scale:g}:{each.horizon}" for each in message.phases)
        recipe = describe(message) | {"phases": phases or "none"}
        require(matches(recipe, wanted), None, f"a Recipe with {show(wanted)}", recipe)

    def do_expect_weights(self, label: str, most: float) -> None:
        weights = [entry.weight for entry in self.nodes[label].view.neighbours]
        fit = min(weights) > 0 and sum(weights) <= most + 1e-12
        require(fit, None, f"positive weights at {label} that sum to at most {most}", weights)

    def do_expect_tree(self, *labels: str) -> None:
        """These, or else all nodes, form a tree in which parents and children name each other."""
        labels = labels or (*self.nodes,)
        views = {label: self.nodes[label].view for label in labels}

        def pairs(kin: int) -> list[tuple[str, str]]:
            return [
                (a, n.name) for a, view in views.items() for n in view.neighbours if n.kin == kin
            ]

        upwards, downwards = pairs(pb.Neighbour.KIN_PARENT), pairs(pb.Neighbour.KIN_CHILD)
        mutual = sorted(upwards) == sorted((child, parent) for parent, child in downwards)
        require(mutual, "K18", f"the children of the parents {upwards}", downwards)
        for label, _ in downwards if self.case.mesh else ():
            require(views[label].aggregates, "K27", "children for aggregators alone", label)
        parents, tops = dict(upwards), set(labels)
        for _ in labels:
            tops = {parents.get(name, name) for name in tops}
        spans = len(upwards) == len(parents) == len(labels) - 1 and len(tops) == 1
        require(spans, "K18", f"a tree of {', '.join(labels)}", f"the parents {upwards}")

    async def do_start(self) -> None:
        """Boots the subject, and has every planned node admitted with its planned links."""
        await self.do_boot()
        for name in self.plan.nodes:
            self.do_connect(name)
        await self.do_expect_fleet()

    async def do_expect_fleet(self) -> None:
        self.do_keep_reporting(*self.case.mesh)  # An aggregator that is silent would be replaced.
        for name in self.plan.nodes:
            others = [b if a == name else a for a, b, _ in self.edges if name in (a, b)]
            wanted = {"neighbours": ",".join(sorted(others))} if others else {"member": "true"}
            await self.do_expect_view(name, paused="false", **wanted)
        self.do_mark()
        # Nothing answers a report. Once a chunk behind it has come through, it has been read.
        for name, node in self.nodes.items():
            if node.view.neighbours and not node.is_remote:
                self.do_send(name, node.view.neighbours[0].name)
        await self.do_expect_delivery()


def _has_view(node: Node, wanted: dict[str, str]) -> bool:
    return bool(node.view.epoch) and matches(_describe(node, node.view), wanted)


def _seen_view(node: Node, wanted: dict[str, str]) -> object:
    fields = _describe(node, node.view)
    return {key: fields[key] for key in wanted} if node.view.epoch else "no View"


def _describe(node: Node, view: pb.View) -> dict[str, object]:
    links, old = ({entry.link for entry in v.neighbours} for v in (view, node.marked))
    return describe(view) | {
        "member": bool(view.incarnation),
        "neighbours": ",".join(sorted(entry.name for entry in view.neighbours)) or "none",
        "paused": bool(view.paused),
        "leads": view.HasField("leading"),
        "snapshot": bool(view.leading.snapshot),
        "seeds": view.leading.seed,
        "floor": view.leading.floor,
        "fades": bool(view.leading.fade_until),
        "epoch": "same" if view.epoch == node.marked.epoch else "new",
        "era": "same" if view.era == node.marked.era else "new",
        "incarnation": "same" if view.incarnation == node.marked.incarnation else "new",
        "links": "same" if links <= old else "new",
    }

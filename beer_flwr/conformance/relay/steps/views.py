"""Steps that wait for the views that a relay hands out."""

from beer_flwr.conformance.relay.steps.chunks import ChunkSteps
from beer_flwr.conformance.relay.watch import PlayedNode
from beer_flwr.conformance.script import QUIET_SECONDS, describe, matches, require, require_fields
from beer_flwr.wire import beer_pb2 as pb


class RelayViewSteps(ChunkSteps):
    def do_mark(self) -> None:
        """Remembers the views, so that later steps can call a field `same` or `new`.

        Those fields are `incarnation`, `links`, `era` and `epoch`.
        """
        for node in self.nodes.values():
            node.marked = node.view

    async def do_expect_view(self, *nodes: PlayedNode, **wanted: object) -> None:
        for node in nodes:
            await self.find(
                f"a View for {node.label}",
                wanted,
                lambda: [node.describe_view()] if node.view.epoch else [],  # noqa: B023
                allow=min(5, self.plan.grace_seconds),
            )

    async def do_hold(
        self, *nodes: PlayedNode, seconds: float = QUIET_SECONDS, **wanted: str
    ) -> None:
        """Requires that for so long the views keep these fields, and only owed chunks come."""
        await self.do_expect_view(*nodes, **wanted)
        await self.within(
            seconds, lambda: not all(matches(node.describe_view(), wanted) for node in nodes)
        )
        for node in nodes:
            require_fields(node.describe_view(), wanted, f"the View of {node.label} to keep")

    async def do_expect_recipe(self, node: PlayedNode, **wanted: str) -> None:
        await self.do_expect_view(node, member=True)
        recipe = node.view.recipe
        phases = ",".join(f"{each.after}:{each.scale:g}:{each.horizon}" for each in recipe.phases)
        require_fields(describe(recipe) | {"phases": phases}, wanted, "a Recipe with")

    def do_expect_weights(self, node: PlayedNode, most: float) -> None:
        weights = [entry.weight for entry in node.view.neighbours]
        fit = min(weights) > 0 and sum(weights) <= most + 1e-12
        require(fit, None, f"positive weights at {node.label} that sum to at most {most}", weights)

    def do_expect_tree(self, *nodes: PlayedNode) -> None:
        """These, or else all nodes, form a tree in which parents and children name each other."""
        views = {node.name: node.view for node in nodes or self.nodes.values()}
        entries = [(name, entry) for name, view in views.items() for entry in view.neighbours]
        upwards = sorted((a, b.name) for a, b in entries if b.kin == pb.Neighbour.KIN_PARENT)
        downwards = sorted((b.name, a) for a, b in entries if b.kin == pb.Neighbour.KIN_CHILD)
        require(upwards == downwards, "K18", f"the children and parents {upwards}", downwards)
        for _, parent in upwards if self.case.mesh else ():
            require(views[parent].aggregates, "K27", "children for aggregators alone", parent)
        parents, tops = dict(upwards), set(views)
        for _ in views:
            tops = {parents.get(name, name) for name in tops}
        spans = len(upwards) == len(parents) == len(views) - 1 and len(tops) == 1
        require(spans, "K18", f"a tree of {', '.join(views)}", f"the parents {upwards}")

    async def do_start(self) -> None:
        """Boots the subject, and has every planned node admitted with its planned links."""
        await self.do_boot()
        for name in self.plan.nodes:
            self.do_connect(name)
        await self.do_expect_fleet()

    async def do_expect_fleet(self) -> None:
        """Waits until every planned node is a member with its planned links, and sets the mark."""
        if self.case.mesh:  # An aggregator that is silent would be replaced.
            self.do_keep_reporting(*self.nodes.values())
        for name in self.plan.nodes:
            others = [b if a == name else a for a, b, _ in self.edges if name in (a, b)]
            wanted = {"neighbours": ",".join(sorted(others))} if others else {"member": "true"}
            await self.do_expect_view(self.nodes[name], paused=False, **wanted)
        self.do_mark()
        # Nothing answers a report. Once a chunk behind it has come through, it has been read.
        for node in self.nodes.values():
            if node.view.neighbours and not node.is_remote:
                self.do_send(node, self.nodes[node.view.neighbours[0].name])
        await self.do_expect_delivery()

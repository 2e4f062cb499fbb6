"""The results of a run that has ended, its final and its best model, and who may supply them."""

from beer_flwr.wire import beer_pb2 as pb

FINAL, BEST = 1, 2  # The numbers of their exports. The admin's pulls have higher ones.
FILE_NAMES = {FINAL: "final.sealed", BEST: "best.sealed"}


def holds(report: pb.Report, round_: int) -> bool:
    """Whether the node has the model of that round, as the final one or as one that it keeps."""
    is_final = report.final and report.round == round_
    return is_final or any(each.round == round_ for each in report.kept)


def may_leave_results(name: str, plan: pb.Plan, recipe: pb.Recipe) -> bool:
    """Whether a node may supply the result. On the mesh it must be allowed to aggregate."""
    return not (recipe.mesh and plan.aggregators) or name in plan.aggregators

"""The verdict on a run inside Flower."""

import math

from flwr.serverapp.strategy import Result

from beer_flwr.core.layout import Layout, Role
from beer_flwr.flower.courier import Traffic
from beer_flwr.flower.hub import Hub
from beer_flwr.flower.metrics import numbers, training_loss
from beer_flwr.report import verdict
from beer_flwr.report.verdict import Verdict


def conclude(hub: Hub, layout: Layout, traffic: Traffic, result: Result) -> Verdict:
    moved = verdict.traffic(
        traffic.uploaded.total() / hub.nodes,
        traffic.downloaded.total() / hub.nodes,
        rounds=hub.round,
        values=layout.size() + layout.size(Role.BUFFER),
    )
    losses = (training_loss(numbers(each)) for each in result.train_metrics_clientapp.values())
    scores = [*(result.evaluate_metrics_serverapp or result.evaluate_metrics_clientapp).values()]
    learned = verdict.learning(
        [loss for loss in losses if loss is not None and math.isfinite(loss)],
        local_steps=verdict.APP_STEPS,
        first=numbers(scores[0]) if scores[1:] else None,
        last=numbers(scores[-1]) if scores else None,
        lr="the app's learning rate",
    )
    return verdict.judge(moved, verdict.agreement(hub.drifts), learned)

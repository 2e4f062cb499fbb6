"""The golden runs, which the product made, against the mirrors, which follow the specification."""

import numpy as np
import pytest
from google.protobuf import json_format

from beer_flwr.conformance.catalog import vectors
from beer_flwr.conformance.client.graph.mirror import GraphMirror, Mean, Public, Pull
from beer_flwr.conformance.client.mesh.mirror import MeshMirror
from beer_flwr.conformance.client.mirror import INDEX, Delta
from beer_flwr.tasks import NodeInfo
from beer_flwr.tasks.conformance import Conformance
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import Parcel

RUNS = {run["name"]: run for run in vectors("step")}


def array(text, kind="u1"):
    return np.frombuffer(bytes.fromhex(text), kind)


def delta(t, q, q_g, buffers, weight, size, length):
    return Delta(t, array(q), array(q_g), array(buffers, "<f4"), weight, size, length)


def rounds(run):
    for t, deltas in enumerate(run["rounds"], 1):
        yield [delta(t, **fields) for fields in deltas]


def middle_node(kind, run):
    task = Conformance(NodeInfo("", INDEX, 3, options=run["options"]))
    mirror = kind(task, json_format.ParseDict(run["recipe"], pb.Recipe()), exact=True)
    mirror.take_up()
    return mirror


@pytest.mark.parametrize("name", ["graph", "graph-with-long-rounds"])
def test_a_run_on_a_graph_is_as_specified(name):
    run = RUNS[name]
    mirror = middle_node(GraphMirror, run)
    own, first = mirror.own, run["rounds"][0]
    publics = {j: Public(own.h, own.g, own.b, first[j]["weight"]) for j in (0, 2)}

    def pulls():
        return [
            Pull(j, link["weight"], publics[j])
            for j, link in zip(publics, run["links"], strict=True)
        ]

    for deltas in rounds(run):
        mirror.follow(deltas[INDEX], pulls())
        assert mirror.b.tobytes() == deltas[INDEX].b.tobytes()
        publics = {j: mirror.after(public, deltas[j]) for j, public in publics.items()}

    def decoded(j):
        mean = run["means"][j]
        x = mirror.code.decode(array(mean["payload"]), publics[j].h)
        return Mean(x, array(mean["buffers"], "<f4"), mean["weight"])

    sent = run["means"][INDEX]
    header = pb.Header(mean=pb.Mean(weight=sent["weight"]))
    parcel = Parcel.of(header, array(sent["payload"]), array(sent["buffers"]))
    mirror.follow_mean(parcel, pulls(), [(decoded(2), publics[2].h)])
    final = decoded(0)
    assert {"x": final.x.tobytes().hex(), "buffers": final.b.tobytes().hex()} == run["final"]


@pytest.mark.parametrize("name", ["mesh", "mesh-with-long-rounds", "mesh-that-clips"])
def test_a_run_on_the_mesh_is_as_specified(name):
    run = RUNS[name]
    mirror = middle_node(MeshMirror, run)
    for deltas in rounds(run):
        mirror.follow(deltas[INDEX])
        mirror.complete(deltas, INDEX)
    assert {"x": mirror.x.tobytes().hex(), "buffers": mirror.b.tobytes().hex()} == run["final"]

from tests.support import quadratic


def test_separate_processes_reach_the_optimum(deployment):
    deployment.init({"fleet.nodes": 3, "training.rounds": 200})
    deployment.relay()
    for index, client in enumerate(deployment.clients()):
        client.ends()
        assert quadratic.error(deployment.model(index)["x"], range(3)) < 1e-3
    assert deployment.status()["state"] == "ended"

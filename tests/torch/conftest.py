import pytest

from beer_flwr.protocol.node.mesh.tree_links import TreeLinks


def pytest_pycollect_makemodule():
    pytest.importorskip("torch")  # skips this whole folder


@pytest.fixture
def fleet(deployment):
    from tests.torch.support import Fleet

    fleet = Fleet(deployment)
    yield fleet
    fleet.stop()


@pytest.fixture
def deltas(monkeypatch):
    """Every delta that a member of a mesh publishes in this process, an aggregator's own too."""
    published, publish = [], TreeLinks.publish

    def record(tree, delta, **options):
        published.append(delta)
        publish(tree, delta, **options)

    monkeypatch.setattr(TreeLinks, "publish", record)
    return published

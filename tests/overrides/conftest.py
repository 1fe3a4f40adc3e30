import pytest

from tests.support.zookeeper import ZooKeeper


@pytest.fixture(scope="session")
def shared_zookeeper(tmp_path_factory):
    server = ZooKeeper(tmp_path_factory.mktemp("zookeeper"))
    yield server
    server.stop()


@pytest.fixture
def zookeeper(shared_zookeeper):
    """A running, empty ZooKeeper, which the test may stop."""
    shared_zookeeper.start()
    with shared_zookeeper.client() as client:
        client.delete("/flags", recursive=True)
    return shared_zookeeper

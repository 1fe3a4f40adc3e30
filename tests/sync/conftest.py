import pytest

from tests.support.backend import FakeBackend
from tests.support.bare import Crowd
from tests.support.grpc_clients import Grpcio, Grpclib
from tests.support.nodes import flag


@pytest.fixture(params=[Grpcio, Grpclib])
def connect(request):
    """Each independent gRPC client in turn."""
    return request.param


@pytest.fixture
async def backend():
    async with FakeBackend({"checkout": flag("on")}, revision=1) as backend:
        yield backend


@pytest.fixture
async def crowd():
    with Crowd() as crowd:
        yield crowd

"""The messages of schema/, compiled by Google's protoc, so that tests share no codec with relay.

`pb.SyncFlagsRequest`, `pb.FromParent`, `pb.HealthCheckRequest` and so on. They live in a pool of
their own, since the flagd provider registers the same names, without deltas, in the default one.
"""

import tempfile
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace

from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_tools import protoc

SCHEMA = Path(__file__).parents[2] / "schema"
PROTOS = ["flagd/sync/v1/sync.proto", "relay/v1/relay.proto", "grpc/health/v1/health.proto"]

SYNC_FLAGS = "/flagd.sync.v1.FlagSyncService/SyncFlags"
FETCH_ALL_FLAGS = "/flagd.sync.v1.FlagSyncService/FetchAllFlags"
GET_METADATA = "/flagd.sync.v1.FlagSyncService/GetMetadata"
SUBSCRIBE = "/relay.v1.Relay/Subscribe"
HEALTH_CHECK = "/grpc.health.v1.Health/Check"
HEALTH_WATCH = "/grpc.health.v1.Health/Watch"


def compile_messages(*protos):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "descriptors")
        includes = [f"-I{SCHEMA}", f"-I{files('grpc_tools') / '_proto'}"]
        assert not protoc.main(["protoc", *includes, "--include_imports", f"-o{output}", *protos])
        described = descriptor_pb2.FileDescriptorSet.FromString(output.read_bytes())
    classes = message_factory.GetMessages(described.file, DescriptorPool())
    return SimpleNamespace(**{name.rpartition(".")[2]: kind for name, kind in classes.items()})


pb = compile_messages(*PROTOS)

"""Every real client, unmodified, through the whole life of a node."""

import pytest
import trustme

from tests.clients import drivers
from tests.support.nodes import eventually, write_flags

CLIENTS = [
    (client, resolver)
    for client in ("python", "javascript", "go", "java", "grpcurl")
    for resolver in ("in-process", "rpc")
] + [("flagd", "in-process")]


def publish(flag_file, colour):
    def colours(key, flag_set, default):
        variants = {name: name for name in ("red", "green", "blue", "black")}
        metadata = {"flagSetId": flag_set}
        return {
            "key": key,
            "state": "ENABLED",
            "variants": variants,
            "defaultVariant": default,
            "metadata": metadata,
        }

    # Without the selector, the other set's flag would win the key.
    write_flags(
        flag_file,
        [
            colours("colour", "mine", colour),
            colours("colour", "other", "black"),
            colours("theirs", "other", "black"),
        ],
    )


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
@pytest.mark.parametrize(("client", "resolver"), CLIENTS)
async def test_connect_select_change_override_and_restart(
    nodes, flag_file, tmp_path, client, resolver, secure
):
    publish(flag_file, "red")
    ca, ca_file, settings = trustme.CA(), None, {}
    if secure:
        ca.cert_pem.write_to_path(ca_file := tmp_path / "ca.pem")
        ca.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(
            pem := tmp_path / "tls.pem"
        )
        settings = {"tls": {"cert_file": str(pem), "key_file": str(pem)}}
    origin = await nodes.start(flag_file)
    # This release of the Java provider sends no selector in RPC mode, so its node has to select.
    selector = "flagSetId=mine" if (client, resolver) == ("java", "rpc") else ""
    node = await nodes.start({"uri": origin.uri, "selector": selector}, **settings)
    await eventually(lambda: node.state.ready)

    async with getattr(drivers, client)(node.port, resolver, "flagSetId=mine", ca_file) as look_up:

        async def sees(colour):
            async def check():
                assert await look_up("colour") == colour

            await eventually(check)

        await sees("red")
        assert await look_up("theirs") == drivers.NONE

        publish(flag_file, "green")
        await sees("green")

        emergency = node.state_dir / "flag.db"
        write_flags(emergency, [{"id": "colour", "rules": [{"value": "killed"}]}])
        await sees("killed")
        emergency.unlink()
        await sees("green")

        await node.stop()
        publish(flag_file, "blue")
        await node.start()
        await sees("blue")

"""Settings: their three layers, their errors, and the files and page that describe them."""

import re

import pytest
import yaml

from relay.config.errors import BadSetting
from relay.config.load import load_settings, setting_paths, sources_from
from relay.config.trusted_keys import entry_for
from tests.support.nodes import ROOT


@pytest.fixture
def load(tmp_path):
    def load(text, environment=None, **command_line):
        file = tmp_path / "relay.toml"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_settings(file, environment or {}, command_line)

    return load


def test_an_option_beats_the_environment_which_beats_the_file(load):
    file = 'name = "file"\nsync_port = 1\nheartbeat_secs = 1\ncontext = {a = "file", b = "file"}'
    environment = {"RELAY_NAME": "env", "RELAY_SYNC_PORT": "2", "RELAY_RETRY_MAX_SECS": "7"}
    settings = load(file, environment, name="option", context={"b": "option"})
    assert (settings.name, settings.sync_port, settings.heartbeat_secs) == ("option", 2, 1)
    assert (settings.retry.initial_secs, settings.retry.max_secs) == (1, 7)
    assert settings.context == {"a": "file", "b": "option"}


def test_the_defaults_are_safe():
    settings = load_settings()
    assert (settings.listen, settings.sync_port) == ("127.0.0.1", 8015)
    assert (settings.allow_anonymous, settings.cors_origins) == (False, ())
    assert settings.local_snapshots


def test_lists_sources_and_keys_come_from_the_environment():
    settings = load_settings(
        environment={
            "RELAY_URI": "file:a,b.json,grpc://parent:1",
            "RELAY_CLIENT_ID": "edge-1",
            "RELAY_CLIENT_SECRET": "hush",
            "RELAY_ALLOW_ANONYMOUS": "web,mobile",
            "RELAY_OVERRIDES_PEERS": "grpc://a:1,grpc://b:1",
            "RELAY_SYNC_HTTP_ENABLED": "false",
            "RELAY_PORT": "tcp://10.0.0.1:8015",  # Kubernetes sets this for a service named relay.
        }
    )
    file, parent = settings.sources
    assert (file.source_name, file.client_secret) == ("a,b.json", None)
    assert (parent.source_name, parent.client_id, parent.client_secret) == (
        "parent:1",
        "edge-1",
        "hush",
    )
    assert settings.allow_anonymous == {"web", "mobile"}
    assert settings.overrides.peers == ("grpc://a:1", "grpc://b:1")
    assert settings.sync_http_enabled is False


def test_uris_come_before_sources_as_in_flagd():
    sources = sources_from(["a.json"], '[{"uri": "b.json", "provider": "file"}]')
    assert [source["uri"] for source in sources] == ["a.json", "file:b.json"]


def test_paths_are_relative_to_the_file_and_a_source_keeps_its_spelling(load, tmp_path):
    settings = load(
        """
        state_dir = "state"
        sources = [{uri = "./flags.json"}, {uri = "grpc://up", client_secret_file = "keys/up"}]
        tls = {cert_file = "tls.crt", key_file = "/etc/tls.key"}
        bootstrap = {source = "eu.fgs", trusted_keys = ["KEY"]}
        """.replace("KEY", entry_for(bytes(32)))
    )
    assert settings.state_dir == tmp_path / "state"
    assert settings.sources[0].address.path == tmp_path / "flags.json"
    assert settings.sources[0].source_name == "./flags.json"
    assert settings.sources[1].client_secret_file == tmp_path / "keys/up"
    assert (settings.tls.cert_file, str(settings.tls.key_file)) == (
        tmp_path / "tls.crt",
        "/etc/tls.key",
    )
    assert settings.bootstrap.source == str(tmp_path / "eu.fgs")


def test_a_file_saved_on_windows_reads_the_same(load):
    text = 'name = "eu"\n[[sources]]\nuri = "flags.json"\n'
    assert load(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()) == load(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("heartbeat_sec = 1", "unknown setting 'heartbeat_sec'; did you mean 'heartbeat_secs'?"),
        ("[[sources]]\nuri = 'a'\nselecter = 'x'", "did you mean 'selector'?"),
        ("[retry]\nmax_sec = 1", "did you mean 'max_secs'?"),
        ("[teams.a]\nflag_set = ['a']", "did you mean 'flag_sets'?"),
        ("[[sources]]\nuri = 'a'\nsync_port = 1", "it belongs at the top of the file"),
        ("sync_port = 70000", "sync_port: Expected `int` <= 65535"),
        ("heartbeat_secs = 0", "heartbeat_secs: Expected `float` > 0"),
        ("heartbeat_secs = nan", "heartbeat_secs: Expected `float` > 0"),
        ("fractional = 'v1'", "fractional: Invalid enum value 'v1'"),
        ("name = ", "is not valid TOML"),
        ("sources = 'flags.json'", "sources: Expected `array`"),
        ("[[sources]]\nuri = 's3://bucket/flags.json'", "s3:// sources are not supported"),
        ("[[sources]]\nuri = 'grpc://'", "needs a host"),
        ("[[sources]]\nuri = 'grpc://a'\nselector = 'team=x'", "unknown selector filter 'team'"),
        ("[[sources]]\nuri = 'grpc://a'\nca_file = 'ca'", "need grpcs://"),
        (
            "sources = [{uri = 'grpc://a', client_id = 'x'}, {uri = 'grpc://b', client_id = 'x'}]",
            "two sources have the client_id 'x'",
        ),
        ("[[sources]]\nuri = 'grpc://a'\nclient_id = '../x'", "a client_id has only"),
        ("[[clients]]\nid = 'a'\nteam = 'nobody'", "'nobody', which is not a team"),
        ("[[clients]]\nid = 'a'\nkey_sha256 = 'relay_abc'", "64 hex digits, not the key"),
        ("[tls]\ncert_file = 'a'", "missing required field `key_file`"),
    ],
)
def test_a_mistake_is_named(load, text, expected):
    with pytest.raises(BadSetting, match=re.escape(expected)):
        load(text)


@pytest.mark.parametrize(
    "file", sorted((ROOT / "configs").glob("*.toml")), ids=lambda file: file.name
)
def test_each_example_loads(file):
    assert load_settings(file).sources


def test_the_settings_in_the_kubernetes_example_load(load):
    manifests = yaml.safe_load_all((ROOT / "configs/kubernetes/relay.yaml").read_text())
    [text] = [each["data"]["relay.toml"] for each in manifests if each["kind"] == "ConfigMap"]
    assert load(text).overrides.peers


def test_the_manual_lists_every_setting_with_its_default():
    page = (ROOT / "docs/settings.md").read_text()
    listed = dict(re.findall(r"^\| `([\w.]+)` \| *([^|]*?) *\|", page, re.MULTILINE))
    assert set(listed) == {".".join(path) for path, _ in setting_paths()}

    settings = load_settings(command_line={"sources": [{"uri": "grpc://up"}]})
    sections = {"": settings, "sources": settings.sources[0], "retry": settings.retry}
    for name, shown in listed.items():
        section, _, key = name.rpartition(".")
        default = getattr(sections.get(section), key, None)
        if isinstance(default, int | float) or (
            isinstance(default, str) and default and key != "uri"
        ):
            assert shown == f"`{str(default).lower()}`", name

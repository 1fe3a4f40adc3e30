"""The metrics, and the manual, alerts and dashboard that name them."""

import json
import re
import shutil
import signal
import ssl
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trio
import trustme
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from relay.serve.metrics.catalog import METRICS
from relay.state.meters import MAX_SAMPLES
from tests.support.built import built
from tests.support.grpc_clients import Grpclib
from tests.support.metrics import scrape, until_metrics
from tests.support.nodes import ROOT, eventually, flag, free_port, write_flags

ENDED = "feature_flag_flagd_sync_stream_duration_seconds_count"
OFTEN = {"OTEL_METRIC_EXPORT_INTERVAL": "200"}


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


async def exposition(nodes, flag_file):
    """/metrics of a node on which every metric has a value."""
    node = await nodes.start(flag_file)
    for name, metric in METRICS.items():
        meters = node.state.meters
        (meters.record if metric.kind == "histogram" else meters.set)(name, 1)
    return (await node.get("/metrics")).text


def dashboard_queries():
    panels = json.loads((ROOT / "configs/grafana.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel["targets"]]


async def test_metrics_follow_a_chain_into_an_outage(nodes, flag_file):
    origin = await nodes.start(flag_file)
    edge = await nodes.start(origin)
    well = {"relay_ready": 1, "relay_state{state=live}": 1, "relay_config_age_seconds": 0}
    await until_metrics(edge, well | {"relay_flags": 1, "relay_children": 0})
    await until_metrics(origin, {"relay_children": 1, "relay_subscribers{protocol=relay.v1}": 1})

    write_flags(flag_file, {"checkout": flag(), "search": flag()})
    await until_metrics(edge, {"relay_flags": 2})
    flag_file.write_text("{")
    values = await until_metrics(origin, {"relay_state{state=stream_lost}": 1})
    assert values["relay_refused_updates_total{kind=document}"] >= 1
    assert values["relay_fanout_duration_seconds_count"] >= 1
    await origin.stop()

    async def cut_off():
        values = await scrape(edge)
        assert values["relay_reconnects_total"] > 0 and values["relay_config_age_seconds"] > 0
        assert values["relay_ready"] == values["relay_config_source{source=stream}"] == 1

    await eventually(cut_off)


async def test_a_node_with_no_flags_has_no_age(nodes):
    values = await scrape(await nodes.start(f"grpc://127.0.0.1:{free_port()}"))
    assert (values["relay_ready"], values["relay_state{state=starting}"]) == (0, 1)
    assert "relay_config_age_seconds" not in values


async def test_streams_count_under_flagds_names_with_no_text_of_the_clients(nodes, flag_file):
    node = await nodes.start(flag_file)
    async with Grpclib(node) as grpc, grpc.sync("flagSetId=mine", provider_id="mine") as stream:
        await stream.call.receive()
        await until_metrics(node, {"feature_flag_flagd_sync_active_streams": 1})
    ended = f"{ENDED}{{protocol=flagd.sync.v1,reason=client_disconnect}}"
    values = await until_metrics(node, {"feature_flag_flagd_sync_active_streams": 0, ended: 1})
    assert not [series for series in values if "mine" in series or "checkout" in series]


async def test_no_sample_is_lost_for_want_of_a_scrape(nodes, flag_file):
    node = await nodes.start(flag_file)
    for _ in range(2):
        for _ in range(MAX_SAMPLES // 2 + 1):
            node.state.meters.record("stream_duration", 1)
        await eventually(lambda: not node.state.meters.samples)
    await until_metrics(node, {ENDED: MAX_SAMPLES + 2})


async def test_a_stall_shows_as_lag(nodes, flag_file):
    node = await nodes.start(flag_file)
    await scrape(node)
    time.sleep(0.75)  # noqa: ASYNC251
    assert (await scrape(node))["relay_event_loop_lag_seconds"] >= 0.5


async def test_the_expiry_is_that_of_the_certificate_in_use(nodes, flag_file, tmp_path):
    authority, pem = trustme.CA(), tmp_path / "tls.pem"

    def issue(year):
        expiry = datetime(year, 1, 1, tzinfo=UTC)
        issued = authority.issue_cert("localhost", not_after=expiry)
        issued.private_key_and_cert_chain_pem.write_to_path(pem)
        return {"relay_certificate_expiry_timestamp_seconds": expiry.timestamp()}

    first = issue(2100)
    node = await nodes.start(flag_file, tls={"cert_file": str(pem), "key_file": str(pem)})
    node.verify = ssl.create_default_context()
    authority.configure_trust(node.verify)
    await until_metrics(node, first)
    await until_metrics(node, issue(2101))


def test_start_up_does_not_import_opentelemetry():
    check = "import sys, relay.node; sys.exit('opentelemetry' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)


async def test_the_standard_switch_turns_them_off(nodes, flag_file, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "TRUE")
    response = await (await nodes.start(flag_file)).get("/metrics")
    assert response.status_code == 404 and "OTEL_SDK_DISABLED" in response.text


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", "must be http/protobuf"),
        ("OTEL_METRIC_EXPORT_INTERVAL", "-1", "larger than zero"),
    ],
)
async def test_a_bad_otlp_setting_is_reported(nodes, flag_file, monkeypatch, name, value, cause):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv(name, value)
    node = await nodes.start(flag_file)
    await until_metrics(node, {"relay_ready": 1, "relay_problems": 1})
    assert cause in (await node.health())["problems"][0]


async def test_a_setting_that_opentelemetry_rejects_does_not_stop_the_node(nodes, flag_file):
    node = await nodes.spawn(flag_file, environment={"OTEL_METRICS_EXEMPLAR_FILTER": "odd"})
    assert (await node.get("/metrics")).status_code == 404
    health = await node.health()
    assert health["ready"] and "odd" in health["problems"][0]


async def test_otlp_is_sent_when_asked_for_and_a_dead_receiver_is_survived(nodes, flag_file):
    received = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.extend(ExportMetricsServiceRequest.FromString(body).resource_metrics)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        asked = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        environment = asked | OFTEN | {"OTEL_SERVICE_NAME": "flags"}
        node = await nodes.spawn(flag_file, name="origin", environment=environment)
        await eventually(lambda: received)
        server.shutdown()

    resource = {each.key: each.value.string_value for each in received[-1].resource.attributes}
    assert (resource["service.name"], resource["service.instance.id"]) == ("flags", "origin")
    metrics = {metric.name: metric for metric in received[-1].scope_metrics[0].metrics}
    assert metrics["relay.flags"].gauge.data_points[0].as_int == 1
    assert "feature_flag.flagd.sync.active_streams" in metrics
    await until_metrics(node, {"relay_ready": 1})
    assert await node.stop(signal.SIGTERM) == 0


async def test_the_opentelemetry_collector_takes_them(nodes, flag_file, tmp_path, nursery):
    address, log = f"127.0.0.1:{free_port()}", tmp_path / "collector.log"
    config = {
        "receivers": {"otlp": {"protocols": {"http": {"endpoint": address}}}},
        "exporters": {"debug": {"verbosity": "detailed"}},
        "service": {
            "pipelines": {"metrics": {"receivers": ["otlp"], "exporters": ["debug"]}},
            "telemetry": {"metrics": {"level": "none"}},
        },
    }
    (path := tmp_path / "collector.yaml").write_text(json.dumps(config))
    with log.open("wb") as output:
        await nursery.start(
            partial(trio.run_process, [built("collector"), "--config", path], stderr=output)
        )
    await eventually(lambda: "Everything is ready" in log.read_text())
    environment = OFTEN | {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{address}"}
    await nodes.spawn(flag_file, name="origin", environment=environment)
    await eventually(lambda: "Name: relay.config_age" in log.read_text())
    assert "service.instance.id: Str(origin)" in log.read_text()


def test_the_catalog_has_exactly_the_names_that_the_code_uses():
    source = "".join(path.read_text() for path in (ROOT / "relay").rglob("*.py"))
    used = re.findall(r'(?:meters|now)\.(?:count|set|record)\(\s*"(\w+)"', source)
    assert set(used) == set(METRICS)
    causes = {labels["cause"] for labels in METRICS["resyncs"].starts}
    assert set(re.findall(r'Resync\(\s*"(\w+)"', source)) == causes


async def test_the_manual_alerts_and_dashboard_name_real_metrics(nodes, flag_file):
    exported = set(re.findall(r"^# TYPE (\S+)", await exposition(nodes, flag_file), re.MULTILINE))
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert set(re.findall(r"^\| `((?:relay|feature_flag)_\w+)`", manual, re.MULTILINE)) == exported

    alerts = (ROOT / "configs/alerts.yml").read_text()
    queries = " ".join([*re.findall(r"expr: (.*)", alerts), *dashboard_queries()])
    named = re.findall(r"\b((?:relay|feature_flag)_\w+?)(?:_bucket|_count)?\b", queries)
    assert named and set(named) <= exported
    for alert in re.findall(r"alert: (\w+)", alerts):
        assert f"`{alert}`" in manual
        assert f'"{alert}"' in (ROOT / "configs/alerts.test.yml").read_text()


@needs("promtool")
async def test_promtool_accepts_the_exposition(nodes, flag_file):
    text = await exposition(nodes, flag_file)
    await trio.run_process(["promtool", "check", "metrics"], stdin=text.encode())


@needs("promtool")
def test_each_alert_fires_when_it_should():
    subprocess.run(["promtool", "test", "rules", ROOT / "configs/alerts.test.yml"], check=True)


@needs("promtool")
def test_the_dashboards_queries_parse(tmp_path):
    queries = [query.replace("$__rate_interval", "5m") for query in dashboard_queries()]
    rules = [{"record": f"panel{n}", "expr": query} for n, query in enumerate(queries)]
    (path := tmp_path / "rules.yml").write_text(
        json.dumps({"groups": [{"name": "g", "rules": rules}]})
    )
    subprocess.run(["promtool", "check", "rules", path], check=True)

"""Real nodes on loopback, in this process or in their own, and ways to wait for them."""

import inspect
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import trio

from relay.config.load import load_settings
from relay.node import open_node

ROOT = Path(__file__).parents[2]
PATIENCE_SECS = 30  # Only a failing test waits this long, so it can allow for a loaded machine.

QUICK = {
    "retry": {"initial_secs": 0.05, "max_secs": 0.2},
    "startup_wait_secs": 2,
    "drain_secs": 0,
}


def flag(default="on", **more):
    """A boolean flag's definition."""
    variants = {"on": True, "off": False}
    return {"state": "ENABLED", "variants": variants, "defaultVariant": default, **more}


def in_set(flag_set, default="on", **more):
    return flag(default, metadata={"flagSetId": flag_set}, **more)


def write_flags(path, flags, **more):
    """Replace a flag file as an editor does. `flags` is the document's object or array."""
    draft = path.with_name(f".{path.name}.new")
    draft.write_text(json.dumps({"flags": flags, **more}))
    draft.replace(path)
    return path


def defaults(document):
    """Each flag's default variant, which is what most tests change and look for."""
    return {key: each["defaultVariant"] for key, each in document["flags"].items()}


def free_port():
    """A port below the ephemeral range, from a block that no other test worker draws on."""
    while True:
        port = 10_000 + os.getpid() % 110 * 200 + next(_PORTS) % 200
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return port


_PORTS = iter(range(os.getpid() // 110 * 37, sys.maxsize))


async def eventually(check, secs=PATIENCE_SECS):
    """Call `check`, sync or async, until it neither fails an assertion nor returns a falsy value.

    None counts as success, so that a check may be a function of assertions.
    """
    deadline = trio.current_time() + secs
    while True:
        try:
            result = check()
            result = await result if inspect.isawaitable(result) else result
            assert result or (result is None and check.__name__ != "<lambda>"), "never came true"
            return result
        except AssertionError, httpx.TransportError:
            if trio.current_time() > deadline:
                raise
        await trio.sleep(0.02)


class Reachable:
    """A node as its HTTP clients see it."""

    port: int
    verify = None
    """Set it to an ssl.SSLContext for a node with TLS."""
    key = None
    """Set it to send a key with every request."""

    @property
    def url(self):
        return f"https://localhost:{self.port}" if self.verify else f"http://127.0.0.1:{self.port}"

    @property
    def uri(self):
        """For a child's `uri`."""
        return self.url.replace("http", "grpc")

    async def request(self, method, path, *, key=None, headers=None, **options):
        key = self.key if key is None else key
        headers = {**({"Authorization": f"Bearer {key}"} if key else {}), **(headers or {})}
        client = httpx.AsyncClient(
            verify=self.verify or False, trust_env=False, timeout=PATIENCE_SECS
        )
        async with client:
            return await client.request(method, self.url + path, headers=headers, **options)

    async def get(self, path, **options):
        return await self.request("GET", path, **options)

    async def health(self, **options):
        return (await self.get("/health/detail", **options)).json()

    async def document(self, selector="", **options):
        response = await self.get("/v1/flags", params={"selector": selector}, **options)
        assert response.status_code == 200, response.text
        return response.json()

    async def until_ready(self):
        async def ready():
            assert (await self.get("/readyz")).status_code == 200

        await eventually(ready)
        return self

    async def until_serving(self, expected, selector="", **options):
        """Wait until its flags are exactly these keys, with these default variants."""

        async def serving():
            assert defaults(await self.document(selector, **options)) == expected

        await eventually(serving)

    async def until_health(self, **expected):
        async def healthy():
            health = await self.health()
            assert {name: health[name] for name in expected} == expected, health
            return health

        return await eventually(healthy)


class LocalNode(Reachable):
    """A node in this process. `node` is the running relay.node.Node."""

    def __init__(self, nursery, table):
        self.table = table
        self.port = table["sync_port"]
        self.state_dir = Path(table["state_dir"])
        self._nursery = nursery

    @property
    def state(self):
        return self.node.state

    async def start(self, **changes):
        """Start it, or start it again on the same port and state folder."""
        self.table |= changes
        self._stopping, self._stopped = trio.Event(), trio.Event()
        self.node = await self._nursery.start(self._run, load_settings(command_line=self.table))
        return self

    async def stop(self):
        """With no drain: its connections just close."""
        self._stopping.set()
        await self._stopped.wait()

    def reconfigure(self, **changes):
        self.table |= changes
        self.node.reconfigure(load_settings(command_line=self.table))

    async def _run(self, settings, task_status):
        async with open_node(settings) as node:
            task_status.started(node)
            await self._stopping.wait()
        self._stopped.set()


class NodeProcess(Reachable):
    """`relay serve --config` in a process of its own. Its log is in `log`."""

    def __init__(self, folder, table):
        self.table = table
        self.port = table["sync_port"]
        self.state_dir = Path(table["state_dir"])
        self.config = folder / f"{table['name']}.toml"
        self._log = folder / f"{table['name']}.log"
        self.process = None

    @property
    def log(self):
        return self._log.read_text()

    def write_config(self, **changes):
        self.table |= changes
        draft = self.config.with_suffix(".new")
        draft.write_text("".join(f"{key} = {_toml(value)}\n" for key, value in self.table.items()))
        draft.replace(self.config)

    def launch(self, *arguments, environment=None):
        self.write_config()
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                relay_command("serve", "--config", self.config, *arguments),
                stdout=log,
                stderr=log,
                env=child_environment(environment),
            )
        return self

    async def start(self, *arguments, environment=None, **changes):
        """Start it, or start it again, and wait until its port is open."""
        self.table |= changes
        self.launch(*arguments, environment=environment)

        def listening():
            if self.process.poll() is not None:
                raise RuntimeError(f"the node exited with {self.process.returncode}:\n{self.log}")
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        await eventually(listening)
        return self

    async def stop(self, number=signal.SIGKILL):
        """Signal it, and return its exit code."""
        self.process.send_signal(number)
        await eventually(lambda: self.process.poll() is not None)
        return self.process.returncode


class Nodes:
    """Starts nodes that follow the given files, nodes, URIs or source tables."""

    def __init__(self, nursery, folder):
        self.processes = []
        self._nursery, self._folder, self._count = nursery, folder, 0

    async def start(self, *sources, **settings):
        return await LocalNode(self._nursery, self._table(sources, settings)).start()

    async def spawn(self, *sources, environment=None, **settings):
        return await self.prepare(*sources, **settings).start(environment=environment)

    def prepare(self, *sources, **settings):
        """A NodeProcess that has not been started."""
        self.processes.append(NodeProcess(self._folder, self._table(sources, settings)))
        return self.processes[-1]

    def kill_all(self):
        for node in self.processes:
            if node.process:
                node.process.kill()
                node.process.wait()
                print(f"--- {node.table['name']} ---\n{node.log}")  # pytest shows it on a failure.

    def _table(self, sources, settings):
        self._count += 1
        name = settings.get("name", f"node-{self._count}")
        return {
            **QUICK,
            "name": name,
            "sync_port": free_port(),
            "state_dir": str(self._folder / f"state-{self._count}"),
            "sources": [
                source if isinstance(source, dict) else {"uri": str(getattr(source, "uri", source))}
                for source in sources
            ],
            **settings,
        }


def relay_command(*arguments):
    return [sys.executable, "-m", "relay", *map(str, arguments)]


def child_environment(more=None):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RELAY_")}
    return {**inherited, "PYTHONPATH": str(ROOT), **(more or {})}


async def run_relay(*arguments, environment=None, **options):
    """Run a command to its end. The result's stdout and stderr are text."""
    with trio.fail_after(2 * PATIENCE_SECS):
        result = await trio.run_process(
            relay_command(*arguments),
            capture_stdout=True,
            capture_stderr=True,
            check=False,
            env=child_environment(environment),
            **options,
        )
    result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    return result


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(str(value) if isinstance(value, Path) else value, ensure_ascii=False)

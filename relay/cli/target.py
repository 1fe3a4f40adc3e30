"""Which node a command is for, and what this host knows of it: its folder, key and certificate."""

import os
import re
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

from relay.cli import Failure
from relay.config.address import Address, parse_address
from relay.config.errors import BadSetting
from relay.config.load import load_settings
from relay.config.settings import Settings
from relay.storage.folder import default_state_dir
from relay.storage.overrides import EMERGENCY_FILE, KEY_FILE, URL_FILE
from relay.watch import read_file

_WHEREABOUTS = ("RELAY_SYNC_PORT", "RELAY_STATE_DIR", "RELAY_OVERRIDES_FILE")
"""A node's other variables may be valid only beside the options that it was started with."""


@dataclass(frozen=True)
class Target:
    address: Address
    state_dir: Path
    emergency_file: Path
    operator_key_file: Path | None
    """None unless the node is this host's, so that the key goes nowhere else by accident."""
    certificate_file: Path | None
    """The node's own, if it was found through its settings."""


def find_target(arguments: Namespace) -> Target:
    settings = _settings(arguments.config)
    folder: Path | None = arguments.state_dir or settings.state_dir
    if not (url := arguments.url):
        folder = folder or default_state_dir(settings.sync_port)
        noted = read_file(folder / URL_FILE)
        url = noted.decode().strip() if isinstance(noted, bytes) else str(settings.sync_port)
    address = node_address(url, secure=bool(arguments.ca_file or arguments.cert_file))
    folder = folder or default_state_dir(settings.sync_port if arguments.config else address.port)
    named = arguments.state_dir or arguments.config or not arguments.url
    is_ours = named or address.host in ("127.0.0.1", "::1", "localhost")
    return Target(
        address,
        folder,
        settings.overrides.file or folder / EMERGENCY_FILE,
        folder / KEY_FILE if is_ours else None,
        settings.tls.cert_file if settings.tls and not arguments.url else None,
    )


def node_address(text: str, *, secure: bool) -> Address:
    """A URL, HOST:PORT, a host with the usual port, or a port on this host."""
    if port := re.fullmatch(r":?([0-9]+)", text):
        text = f"127.0.0.1:{port[1]}"
    elif re.fullmatch(r"[^:/]+|\[[^/]+\]", text):
        text += f":{Settings().sync_port}"
    try:
        address = parse_address(text if "://" in text else f"http{'s' * secure}://{text}")
    except BadSetting as error:
        raise Failure(f"give the node as HOST:PORT or a URL: {error}", exit_code=2) from None
    if not isinstance(address, Address):
        raise Failure("give the node as HOST:PORT or a URL", exit_code=2)
    return address


def _settings(file: Path | None) -> Settings:
    if named := file or os.environ.get("RELAY_CONFIG"):
        return load_settings(Path(named), os.environ)
    return load_settings(None, {name: os.environ.get(name, "") for name in _WHEREABOUTS})

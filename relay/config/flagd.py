"""flagd's `--sources` JSON, as our source settings."""

import re
from collections import Counter
from typing import Any

import msgspec

from relay.config.errors import BadSetting
from relay.flags.names import without_credentials


class _Fields(msgspec.Struct, forbid_unknown_fields=True, rename="camel"):
    pass


class _OAuth(_Fields):
    token_url: str
    client_id: str = msgspec.field(default="", name="clientID")
    client_secret: str = ""
    folder: str = ""
    reload_delay_s: float = 0  # Unused: the folder is read for each token.


class _Source(_Fields):
    """flagd ignores a field that is not for the source's provider, and so do we."""

    uri: str
    provider: str
    headers: dict[str, str] = {}

    auth_header: str = ""
    oauth: _OAuth | None = None
    interval: float = 0
    interval_seed: str = ""  # Unused: polls have jitter.
    timeout_s: float = 0

    tls: bool = False
    cert_path: str = ""
    provider_id: str = msgspec.field(default="", name="providerID")
    selector: str = ""
    max_msg_size: int = 0  # Unused: max_document_bytes is the limit.
    incremental_updates: bool = False
    supports_deltas: bool = True


def sources_from_flagd(text: str) -> list[dict[str, Any]]:
    try:
        entries = msgspec.json.decode(text, type=list[dict[str, Any]])
        sources = msgspec.convert([_as_go_reads(each, _Source) for each in entries], list[_Source])
    except (ValueError, RecursionError) as error:
        raise BadSetting(f"--sources is not a JSON array of flagd's sources: {error}") from None
    tables = [_translate(source) for source in sources]
    seen = Counter[str]()
    for source, table in zip(sources, tables, strict=True):
        if source.provider == "http":  # A name has no query, which may be all that differs.
            seen[name := without_credentials(source.uri)] += 1
            if seen[name] > 1:
                table["name"] = f"{name} ({seen[name]})"
    return tables


def _as_go_reads(entry: dict[str, Any], kind: type[_Fields]) -> dict[str, Any]:
    """Names may be in any letter case, and null is the same as nothing."""
    spelling = {name.lower(): name for name in kind.__struct_encode_fields__}
    given = {spelling.get(k.lower(), k): value for k, value in entry.items() if value is not None}
    if isinstance(given.get("oauth"), dict):
        given["oauth"] = _as_go_reads(given["oauth"], _OAuth)
    return given


def _translate(source: _Source) -> dict[str, Any]:
    match source.provider:
        case "file" | "fsnotify" | "fileinfo":
            return {"uri": f"file:{source.uri}"}
        case "http":
            return _http(source)
        case "grpc":
            return _grpc(source)
        case other:
            raise BadSetting(
                f"--sources: the provider {other!r} is not supported; use file, http or grpc"
            )


def _http(source: _Source) -> dict[str, Any]:
    if not source.uri.lower().startswith(("http://", "https://")):
        raise BadSetting("--sources: an http source's uri must be an http:// or https:// URL")
    oauth = source.oauth
    return _given(
        uri=source.uri,
        headers=_given(Authorization=source.auth_header) | source.headers,
        interval_secs=source.interval,
        timeout_secs=source.timeout_s,
        oauth=oauth
        and _given(
            token_url=oauth.token_url,
            client_id=oauth.client_id,
            client_secret=oauth.client_secret,
            client_dir=oauth.folder,
        ),
    )


def _grpc(source: _Source) -> dict[str, Any]:
    """The uri is one of grpc-go's targets."""
    target = re.sub(r"^(?:dns:///|passthrough:///|grpcs?://|dns:(?![/\d]))", "", source.uri)
    if resolver := re.match(r"(unix|unix-abstract):(?!\d)|([a-z]+)://", target):
        name = resolver[1] or resolver[2]
        raise BadSetting(f"--sources: this {name}: target is not supported; use HOST:PORT")
    if source.cert_path and not source.tls:
        raise BadSetting('--sources: certPath needs "tls": true')
    scheme = "grpcs" if source.tls or source.uri.startswith("grpcs://") else "grpc"
    port = "" if re.search(r":\d+$", target) else ":443"
    return {"supports_deltas": source.supports_deltas} | _given(
        uri=f"{scheme}://{target}{port}",
        name=source.uri if (target != source.uri or port) and "@" not in target else None,
        headers=source.headers,
        ca_file=source.cert_path,
        provider_id=source.provider_id,
        selector=source.selector,
        incremental_updates=source.incremental_updates,
    )


def _given(**fields: Any) -> dict[str, Any]:
    """To Go, a zero is the same as nothing."""
    return {name: value for name, value in fields.items() if value}

"""flagd's `--sources` JSON, as our source settings."""

from typing import Any

import msgspec

from relay.config.errors import BadSetting

_FILES = ("file", "fsnotify", "fileinfo")

# flagd ignores a field that is not for the source's provider, and so do we.
_FIELDS = {
    "http": {"headers": "headers", "interval": "interval_secs", "timeouts": "timeout_secs"},
    "grpc": {
        "headers": "headers",
        "certpath": "ca_file",
        "providerid": "provider_id",
        "selector": "selector",
        "incrementalupdates": "incremental_updates",
    },
}
_KNOWN = {*_FIELDS["http"], *_FIELDS["grpc"], "uri", "provider", "tls", "authheader"}
_KNOWN |= {"supportsdeltas", "intervalseed", "maxmsgsize"}  # Polls have jitter; we take 64 MiB.


def sources_from_flagd(text: str) -> list[dict[str, Any]]:
    try:
        entries = msgspec.json.decode(text, type=list[dict[str, Any]])
    except msgspec.DecodeError as error:
        raise BadSetting(f"--sources must be a JSON array of objects: {error}") from None
    return [_source(entry) for entry in entries]


def _source(entry: dict[str, Any]) -> dict[str, Any]:
    given = {name.lower(): value for name, value in entry.items()}  # Go reads names in any case.
    uri, provider = given.get("uri"), given.get("provider")
    if not isinstance(uri, str) or not isinstance(provider, str):
        raise BadSetting('each of --sources needs a "uri" and a "provider"')
    if provider not in (*_FILES, *_FIELDS):
        raise BadSetting(
            f"--sources: the provider {provider!r} is not supported; use file, http or grpc"
        )
    for name in entry:
        if name.lower() not in _KNOWN:
            raise BadSetting(f"--sources: the field {name!r} is not supported")
    if provider in _FILES:
        return {"uri": f"file:{uri}"}

    source = {ours: given[name] for name, ours in _FIELDS[provider].items() if given.get(name)}
    if provider == "http":
        if not uri.lower().startswith(("http://", "https://")):
            raise BadSetting("--sources: an http source's uri must be an http:// or https:// URL")
        if authorization := given.get("authheader"):
            headers = source.get("headers", {})
            source["headers"] = (
                isinstance(headers, dict) and {"Authorization": authorization} | headers
            )
        return source | {"uri": uri}

    target = uri.removeprefix("dns:///")
    if "://" not in target:
        target = f"{'grpcs' if given.get('tls') else 'grpc'}://{target}"
    return source | {"uri": target, "supports_deltas": given.get("supportsdeltas", True)}

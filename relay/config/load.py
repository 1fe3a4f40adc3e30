"""Putting settings together: the command line beats the environment, which beats the file."""

import codecs
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from relay.config.address import FileAddress, parse_address
from relay.config.errors import BadSetting, nearest
from relay.config.flagd import sources_from_flagd
from relay.config.settings import Settings

type Table = dict[str, Any]

_NEXT_URI = re.compile(r",(?=file:|[a-z]+://)")  # flagd's lists. Other commas belong to a URI.


def load_settings(
    file: Path | None = None,
    environment: Mapping[str, str] = {},
    command_line: Mapping[str, Any] = {},
) -> Settings:
    """`command_line` has the shape of the file. Raises BadSetting."""
    table: Table = {}
    for layer in (_from_file(file) if file else {}, _from_environment(environment), command_line):
        for key, value in layer.items():
            merge = isinstance(value, dict) and isinstance(table.get(key), dict)
            table[key] = table[key] | value if merge else value
    _add_client(table, environment)
    try:
        return msgspec.convert(table, Settings, strict=False, dec_hook=_path)
    except msgspec.ValidationError as error:
        raise BadSetting(_explain(str(error))) from None


def sources_from(uris: list[str], flagd_sources: str | None) -> list[Table]:
    """In flagd's order."""
    sources = [{"uri": uri} for given in uris for uri in _NEXT_URI.split(given)]
    return sources + (sources_from_flagd(flagd_sources) if flagd_sources else [])


def anonymous_from(text: str) -> bool | list[str]:
    """A yes, a no, or teams with commas between them."""
    return {"true": True, "1": True, "false": False, "0": False}.get(text.lower(), text.split(","))


def context_from(pairs: list[str]) -> Table:
    if not all("=" in pair for pair in pairs):
        raise BadSetting("a context value is given as KEY=VALUE")
    return dict(pair.split("=", 1) for pair in pairs)


def _from_file(file: Path) -> Table:
    try:
        text = file.read_bytes().removeprefix(codecs.BOM_UTF8)
        table: Table = msgspec.toml.decode(text)
    except OSError as error:
        raise BadSetting(f"cannot read {file}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BadSetting(f"{file} is not valid TOML: {error}") from None
    if not text.strip():  # As while it is being saved. A reload would revoke every key.
        raise BadSetting(f"{file} is empty")
    _anchor(table, file.absolute().parent)
    return table


def _anchor(table: Table, folder: Path) -> None:
    """Make the file's paths relative to it."""
    sources = table.get("sources")
    sections = [table, table.get("tls"), table.get("bootstrap"), table.get("overrides")]
    for section in sections + (sources if isinstance(sources, list) else []):
        if not isinstance(section, dict):
            continue
        for key, value in list(section.items()):
            if not isinstance(value, str):
                continue
            if key.endswith(("file", "_dir")):
                section[key] = str(folder / Path(value).expanduser())
            elif key == "uri" and isinstance(address := parse_address(value), FileAddress):
                section.setdefault("name", address.name)
                section[key] = f"file:{folder / address.path}"
    match table.get("bootstrap"):
        case {"source": str(source)} if "://" not in source:
            table["bootstrap"]["source"] = str(folder / source)


def _from_environment(environment: Mapping[str, str]) -> Table:
    """RELAY_SYNC_PORT, RELAY_TLS_CERT_FILE and so on.

    An unknown name is no error here, since Kubernetes sets several for a service called relay.
    """
    given = {
        name.removeprefix("RELAY_").lower(): value
        for name, value in environment.items()
        if name.startswith("RELAY_") and value
    }
    table: Table = {}
    if not given:
        return table
    for path, kind in setting_paths():
        text = given.get("_".join(path))
        if text is None or path[0] in ("sources", "teams", "clients"):
            continue
        section = table.setdefault(path[0], {}) if len(path) > 1 else table
        if path == ("allow_anonymous",):
            section[path[-1]] = anonymous_from(text)
        elif path == ("context",):
            section[path[-1]] = context_from(text.split(","))
        else:
            section[path[-1]] = text.split(",") if isinstance(kind, inspect.VarTupleType) else text
    if sources := sources_from([given["uri"]] if "uri" in given else [], given.get("sources")):
        table["sources"] = sources
    return table


def _add_client(table: Table, environment: Mapping[str, str]) -> None:
    """RELAY_CLIENT_ID and RELAY_CLIENT_SECRET(_FILE) belong to the first network source."""
    names = ("client_id", "client_secret", "client_secret_file")
    given = {name: value for name in names if (value := environment.get(f"RELAY_{name.upper()}"))}
    sources = table.get("sources")
    for source in sources if given and isinstance(sources, list) else []:
        match source:
            case {"uri": str(uri)} if not isinstance(parse_address(uri), FileAddress):
                if given.keys() - {"client_id"}:
                    source.update(client_secret=None, client_secret_file=None)
                source.update(given)
                return


def setting_paths() -> Iterator[tuple[tuple[str, ...], inspect.Type]]:
    """Each setting, as (name,) or (section, name), with its type."""
    for name, kind in _fields(inspect.type_info(Settings)):
        inner = _fields(kind)
        yield from (((name, key), of) for key, of in inner) if inner else [((name,), kind)]


def _fields(kind: inspect.Type) -> list[tuple[str, inspect.Type]]:
    match kind:
        case inspect.StructType(fields=fields):
            return [(field.name, field.type) for field in fields]
        case inspect.UnionType(types=(inner, *_)):
            return _fields(inner)
        case inspect.VarTupleType(item_type=inner) | inspect.DictType(value_type=inner):
            return _fields(inner)
    return []


def _path(kind: type, value: object) -> Path:
    if kind is not Path or not isinstance(value, str) or "\0" in value:
        raise TypeError("Expected a path")
    return Path(value)


def _explain(error: str) -> str:
    """Turn msgspec's "cause - at `$.where`" round, and suggest a name for one that is misspelt."""
    cause, _, where = error.partition(" - at `$")
    where = where.strip(".`")
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", cause, re.DOTALL):
        section = re.split(r"\W", where)[0]
        paths = [path for path, _ in setting_paths()]
        here = {path[-1] if section else path[0] for path in paths if section in ("", path[0])}
        cause = f"unknown setting {unknown[1]!r}"
        if guess := nearest(unknown[1], here):
            cause += guess
        elif (unknown[1],) in paths:
            cause += "; it belongs at the top of the file, before any [section]"
    elif cause.startswith("Invalid enum value"):
        kind = dict(setting_paths()).get(tuple(re.sub(r"\[.*?\]", "", where).split(".")))
        for each in kind.types if isinstance(kind, inspect.UnionType) else [kind]:
            if isinstance(each, inspect.LiteralType):
                cause += f"; choose from {', '.join(map(str, each.values))}"
    return f"{where}: {cause}" if where else cause

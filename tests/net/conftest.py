import logging

import pytest
import trustme

from relay.net.tls import client_context, server_context


@pytest.fixture(autouse=True)
def no_proxy_from_outside(monkeypatch):
    for name in ("https_proxy", "http_proxy", "all_proxy", "grpc_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture(autouse=True)
def tracebacks(caplog):
    """The errors that net logged. A test that expects some takes them out."""
    errors = []

    class Collector(logging.Handler):
        def emit(self, record):
            errors.append(self.format(record))

    logger, collector = logging.getLogger("relay.net"), Collector(logging.ERROR)
    logger.addHandler(collector)
    yield errors
    logger.removeHandler(collector)
    assert not errors


class Authority:
    def __init__(self, folder):
        folder.mkdir()
        self.ca = trustme.CA()
        self.file = folder / "ca.pem"
        self.ca.cert_pem.write_to_path(self.file)

    def issue(self, *names, **options):
        """Return the files of a new certificate and of its key."""
        leaf = self.ca.issue_cert(*names, **options)
        cert = self.file.with_name(f"{len(list(self.file.parent.iterdir()))}.crt")
        leaf.cert_chain_pems[0].write_to_path(cert)
        leaf.private_key_pem.write_to_path(cert.with_suffix(".key"))
        return cert, cert.with_suffix(".key")

    def server(self, name="127.0.0.1"):
        context = server_context(*self.issue(name), self.file)
        return lambda: context

    def client(self, alpn="h2", identity=(None, None)):
        cert, key = identity
        return client_context(ca_file=self.file, cert_file=cert, key_file=key, alpn=alpn)


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "ours")


@pytest.fixture
def stranger(tmp_path):
    return Authority(tmp_path / "theirs")

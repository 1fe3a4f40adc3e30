"""A page from another origin, in Chromium, follows a flag with the OFREP web provider."""

import shutil
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trio
from playwright.sync_api import expect, sync_playwright

from tests.evaluation.support import ANN, STAFF, client
from tests.support.node import run_script
from tests.support.nodes import PATIENCE_SECS, flag, write_flags

CHROMIUM = shutil.which("chromium")


@contextmanager
def web_site(folder):
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
async def test_a_page_sees_changes_live_and_across_a_restart(nodes, flag_file, tmp_path):
    def greet_staff(text):
        variants = {"on": text, "off": "hello, stranger"}
        write_flags(flag_file, {"greeting": flag("off", variants=variants, targeting=STAFF)})

    def visit(origin, node):
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=CHROMIUM)
            page, urls = browser.new_page(), []
            page.on("request", lambda request: urls.append(request.url))
            has_title = partial(expect(page).to_have_title, timeout=PATIENCE_SECS * 1000)
            page.goto(origin)
            options = {"baseUrl": node.url, "key": "site-key", "flag": "greeting", "context": ANN}
            page.evaluate("options => showFlag(options)", options)
            has_title("hello, Ann")

            for text in "welcome back", "good evening":
                greet_staff(text)
                has_title(text)

            trio.from_thread.run(node.stop)
            greet_staff("changed meanwhile")
            trio.from_thread.run(node.start)
            has_title("changed meanwhile")
            return urls

    (tmp_path / "page.js").write_text(await run_script("bundle.js", "ofrep-page.js"))
    (tmp_path / "index.html").write_text('<meta charset="utf-8"><script src="page.js"></script>')
    greet_staff("hello, Ann")
    with web_site(tmp_path) as origin:
        node = await nodes.start(flag_file, cors_origins=[origin], clients=[client("site")])
        urls = await trio.to_thread.run_sync(visit, origin, node)
    assert any("/ofrep/v1/sse?ticket=" in url for url in urls)
    assert not any("site-key" in url for url in urls)

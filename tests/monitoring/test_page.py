"""The fleet page in Chromium."""

import shutil
from contextlib import AsyncExitStack

import pytest
from playwright.async_api import async_playwright

from tests.monitoring.support import client, edges, kill_switch, stand_in
from tests.support.nodes import eventually, flag, write_flags
from tests.support.threads import on_asyncio, result_of

CHROMIUM = shutil.which("chromium")
MARKUP = "<img src=x onerror=alert(1)>"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")


async def done(action):
    """Playwright runs on asyncio."""
    return await result_of(on_asyncio(action))


async def until_text(page, selector, *parts):
    async def shown():
        text = "\n".join(await done(page.locator(f"{selector}:visible").all_inner_texts()))
        assert all(part in text for part in parts), text

    await eventually(shown)


def row(name):
    return f'#node-list tr:has(.name:text-is("{name}"))'


@pytest.fixture(scope="module")
def browser():
    playwright = on_asyncio(async_playwright().start()).result()
    yield on_asyncio(playwright.chromium.launch(executable_path=CHROMIUM)).result()
    on_asyncio(playwright.stop()).result()


@pytest.fixture
def page(browser):
    """Fails the test on a script error or a breach of the page's policy. It notes its `urls`."""
    errors = []

    async def new_page():
        page = await browser.new_page()
        page.urls = []
        page.on("pageerror", lambda error: errors.append(error.message))
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
        page.on("request", lambda request: page.urls.append(request.url))
        page.on("websocket", lambda socket: page.urls.append(socket.url))
        return page

    page = on_asyncio(new_page()).result()
    yield page
    on_asyncio(page.close()).result()
    assert not errors


async def test_a_kill_and_an_override_appear_by_themselves(nodes, flag_file, page):
    origin = await nodes.start(flag_file, name="origin")
    relay = await nodes.start(origin, name="relay")
    await nodes.start(relay, name=MARKUP)
    doomed = await nodes.spawn(relay, name="doomed")
    response = await done(page.goto(f"{origin.url}/fleet"))
    assert response.headers["content-security-policy"].startswith("default-src 'none'")
    await until_text(page, "#verdict", "All 4 nodes have the newest flags")

    await doomed.stop()
    await kill_switch(origin, "checkout", reason=MARKUP)
    await until_text(page, row("doomed"), "Lost", "last seen")
    await until_text(page, row(MARKUP), "Synced", "Overridden")
    await until_text(page, row("origin"), "checkout, set here")
    await until_text(page, "#overrides", "checkout", "false", MARKUP)
    await until_text(page, "#verdict", "1 of 4 nodes may not")
    assert await done(page.locator("main img").count()) == 0
    assert all(url.split("/")[2] == f"127.0.0.1:{origin.port}" for url in page.urls)


async def test_it_says_when_its_own_link_is_lost_and_comes_back(nodes, flag_file, page):
    origin = await nodes.start(flag_file)
    await done(page.goto(f"{origin.url}/fleet"))
    await until_text(page, "#link", "Live")
    await origin.stop()
    await until_text(page, "#outage", "lost its link")
    await until_text(page, "#verdict", "When last seen")
    await origin.start()
    await until_text(page, "#link", "Live")
    assert await done(page.is_hidden("#outage"))


async def test_it_asks_for_a_key_and_puts_it_in_no_url(nodes, tmp_path, page):
    flags = write_flags(tmp_path / "flags.json", {"checkout": flag(), MARKUP: flag()})
    origin = await nodes.start(flags, clients=[client("sesame", "operator")])
    await origin.request("POST", "/evaluate", key="sesame", json={"flagKey": "checkout"})
    await done(page.goto(f"{origin.url}/fleet#flags"))
    await until_text(page, "#sign-in", "needs a key")
    await done(page.keyboard.type("wrong\n"))
    await until_text(page, "#refusal", "unknown or revoked")
    await done(page.keyboard.type("sesame\n"))
    await until_text(page, "#flag-list", MARKUP, "checkout", "on 100%")

    await done(page.reload())
    await until_text(page, "#footnote", "2 of 2")
    await done(page.keyboard.type("/check"))
    await until_text(page, "#footnote", "1 of 2")
    assert not [url for url in page.urls if "sesame" in url]

    await done(page.click("#forget"))
    await until_text(page, "#sign-in", "needs a key")
    assert await done(page.evaluate("sessionStorage.length")) == 0


async def test_a_thousand_nodes_by_keyboard_on_a_phone(nodes, flag_file, page):
    origin = await nodes.start(flag_file, name="origin")
    await done(page.set_viewport_size({"width": 360, "height": 740}))
    async with AsyncExitStack() as stack:
        for region in "abcd":
            below = edges(249, f"{region}-{{}}-checkout-7d9f8b6c5.production.example.com:8015")
            below[200] |= {"name": f"ill-{region}", "state": "local", "age_secs": 900}
            await stack.enter_async_context(stand_in(origin, region, children=below))
        await done(page.goto(f"{origin.url}/fleet"))
        await until_text(page, "#verdict", "4 of 1,001 nodes")
        await until_text(page, row("ill-d"), "Stale", "15 min")
        assert await done(page.locator("tr.node").count()) < 30
        assert await done(page.evaluate("document.documentElement.scrollWidth")) == 360

        await done(page.keyboard.press("/"))
        for key in "Tab", "Tab", "Enter":
            await done(page.keyboard.press(key))
        await until_text(page, row("a"), "249 below", "some stale")
        for key in "Enter", "Tab", "Enter":  # The toggle has kept the focus. Next is "more".
            await done(page.keyboard.press(key))
        await until_text(page, "#node-list", "a-248-")

        await done(page.keyboard.type("/C-17-"))
        await until_text(page, "#footnote", "1 of 1,001")
        await until_text(page, "#node-list", "c-17-checkout")

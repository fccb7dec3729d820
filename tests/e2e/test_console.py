"""The web console, in Chromium. With E2E_SCREENSHOTS set to a folder, each page is saved there."""

import os
import shutil

import pytest
from e2b import Sandbox, Template
from playwright.sync_api import expect, sync_playwright

from harness import builds, wait_for
from harness.functions import SERVE, Function, server

HOSTILE = "<img src=x onerror=alert(1)></script>"
QUIET = ["background-networking", "component-update", "sync", "quic", "gpu"]
PATIENCE_MS = 90_000
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    flags = [*(f"--disable-{it}" for it in QUIET), "--host-resolver-rules=MAP *.localhost 127.0.0.1, MAP * ^NOTFOUND"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def origin(node):
    return node.url.replace("127.0.0.1", "console.localhost")


@pytest.fixture
def visitor(browser, origin):
    """A tab at the console. No script may fail in it, break its policy or ask another origin."""
    with browser.new_context(viewport={"width": 1280, "height": 860}, color_scheme="dark") as context:
        context.set_default_timeout(PATIENCE_MS)
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on(
            "console",
            lambda it: faults.append(it.text) if it.type == "error" and "Failed to load" not in it.text else None,
        )
        page.on("request", lambda it: None if it.url.startswith(origin) else faults.append(it.url))
        page.on("dialog", lambda it: it.accept() if it.type == "confirm" else faults.append(it.message))
        page.goto(origin)
        yield page
        assert faults == [] and page.locator("main img, main script").count() == 0


@pytest.fixture
def page(visitor, node):
    sign_in(visitor, node.api_key)
    expect(visitor.get_by_role("link", name="Overview")).to_be_visible()
    return visitor


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def shoot(page, name):
    if folder := os.environ.get("E2E_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")


def card(page, title):
    return page.locator("section.card", has=page.get_by_role("heading", name=title, exact=True))


def test_it_is_behind_a_key_and_shows_a_tenant_only_its_own(visitor, node, sandbox):
    sign_in(visitor, "e2b_0")
    expect(visitor.get_by_role("alert")).to_contain_text("not valid")
    shoot(visitor, "sign-in")
    node.http.post("/tenants", json={"name": "console-guest"}).raise_for_status()
    key = node.http.post("/keys", json={"tenant": "console-guest"}).json()["key"]
    sign_in(visitor, f" {key} ")
    expect(card(visitor, "Pools")).to_contain_text("base")
    assert card(visitor, "Nodes").count() == 0 and visitor.context.cookies() == []
    visitor.get_by_role("link", name="Sandboxes").click()
    expect(visitor.locator("main")).to_contain_text("There is no sandbox")
    visitor.reload()
    expect(visitor.get_by_role("heading", name="Sandboxes")).to_be_visible()
    node.http.delete("/tenants/console-guest").raise_for_status()
    expect(visitor.get_by_label("API key")).to_be_visible()
    assert visitor.evaluate("sessionStorage.length") == 0


def test_it_shows_nodes_pools_and_forks_and_has_a_terminal(page, node, origin):
    other = Sandbox.create(metadata={HOSTILE: HOSTILE}, timeout=900)
    root = Sandbox.create(metadata={"task": "fix-flaky-test", "run": "7"}, timeout=900)

    def fork(name, count):
        made = node.http.post(f"/sandboxes/{name}/fork", json={"count": count, "timeout": 900}).json()
        return [child["sandbox"]["sandboxID"] for child in made]

    children = fork(root.sandbox_id, 2)
    (grandchild,) = fork(children[0], 1)
    (about,) = node.http.get("/nodes").json()
    expect(card(page, "Nodes").locator("tbody tr")).to_contain_text([about["nodeID"]])
    expect(card(page, "Nodes").locator("td").nth(2)).to_contain_text("GiB")
    expect(card(page, "Pools").locator("tbody tr").first).to_contain_text("%")
    expect(card(page, "Events")).to_contain_text(grandchild)
    shoot(page, "overview")

    page.get_by_role("link", name="Sandboxes").click()
    expect(page.locator("tbody tr", has_text=other.sandbox_id)).to_contain_text(f"{HOSTILE} {HOSTILE}")
    page.get_by_label("Filter").fill("task=fix-flaky")
    names = page.locator("tbody td:first-child")
    expect(names).to_have_count(4)
    depths = {text[-20:]: len(text[:-20]) // 3 for text in names.all_text_contents()}
    assert depths == {root.sandbox_id: 0, children[0]: 1, children[1]: 1, grandchild: 2}
    assert list(depths).index(grandchild) == list(depths).index(children[0]) + 1
    shoot(page, "sandboxes")

    page.get_by_role("link", name=children[1]).click()
    page.get_by_role("button", name="Open a shell").click()
    screen = page.get_by_role("log", name="Terminal")
    page.keyboard.type("echo $((6 * 7))x")
    page.keyboard.press("Backspace")
    page.keyboard.type(f"; printf '\\e[31m%s\\e[0m\\n' 'red{HOSTILE}'; seq 40; stty size; sleep 999\n")
    expect(screen.locator("div", has_text="24 1").last).to_be_visible()
    expect(screen.get_by_text("42", exact=True)).to_have_count(1)
    expect(screen.get_by_text(f"red{HOSTILE}", exact=True)).to_have_css("color", "rgb(240, 112, 107)")
    page.keyboard.press("Control+c")
    expect(screen).to_contain_text("^C")
    page.keyboard.type("clear; uname -sr; python3 -c 'print(6 * 7, \"in a microVM\")'; ls --color /\n")
    expect(screen).to_contain_text("42 in a microVM")
    expect(screen.get_by_text("usr", exact=True)).to_be_visible()
    shoot(page, "sandbox")

    page.get_by_role("button", name="Pause").click()
    expect(card(page, "Terminal")).to_contain_text("Closed: The sandbox was not found: the sandbox was paused")
    page.get_by_role("button", name="Delete").click()
    wait_for(lambda: node.state(children[1]) == "gone")
    for name in (other.sandbox_id, root.sandbox_id, children[0], grandchild):
        Sandbox.kill(name)
    page.goto(f"{origin}/#/sandboxes/{grandchild}")
    expect(card(page, "Events")).to_contain_text("killed")


def test_the_screen_follows_what_full_screen_programs_send(visitor):
    show = """async (text) => {
        const { Screen } = await import('/console/screen.js'), answers = []
        const screen = new Screen((answer) => answers.push(answer))
        screen.resize(6, 3)
        for (const character of text) screen.write(character)
        const rows = [...screen.history, ...screen.lines].map((row) => row.map((cell) => cell.text).join('').trimEnd())
        return [...rows, ...answers].join('|')
    }"""
    for text, shown in {
        "abcdef\r\ng": "abcdef|g|",
        "abcdefg\n\n\rh": "abcdef|g||h",
        "abc\x1b[2D\x1b[P\x1b[2@\x1b[3;2Hz": "a  c|| z",
        "a\r\nb\r\nc\x1b[2;3r\x1b[3H\nd": "a|c|d",
        "a\r\nb\x1b[H\x1b[L\x1bM": "||a",
        "ab\x1b[?1049h\x1b[Hother\x1b[?1049lc": "abc||",
        "日本語x\x1b[6n": "日本語|x||\x1b[2;2R",
        "\x1b]0;title\x07\x1b]8;;link\x1b\\\x1b(0lqk\x1b(Be\u0301": "┌─┐e\u0301||",
        "abc\r\nde\x1b[1;2H\x1b[J\x1b[999999999;9999999H\x1b[99999999S\x1b[>4;2mx": "a|||||     x",
    }.items():
        assert visitor.evaluate(show, text) == shown, repr(text)


def test_it_shows_a_builds_log_and_a_functions_latency_and_serves_no_page_of_theirs(page, node, origin):
    template = Template().from_template("base").run_cmd(f"echo 'said{HOSTILE}'; exit 3")
    builds.begin(node, template, "console-build")
    page.get_by_role("link", name="Builds").click()
    page.get_by_role("link", name="console-build").click()
    expect(card(page, "Log").get_by_text(f"said{HOSTILE}").last).to_be_visible()
    expect(page.get_by_role("alert")).to_contain_text("3")
    shoot(page, "build")
    node.http.delete("/templates/console-build").raise_for_status()

    with Function(node, "console-fn") as function:
        function.deploy(server(), *SERVE, "--public")
        for _ in range(30):
            function.ask()
        page.get_by_role("link", name="Functions").click()
        page.get_by_role("link", name="console-fn").click()
        expect(page.locator(".tile", has_text="Requests").locator("b")).to_have_text("30")
        expect(page.get_by_role("img", name="Latency").locator("circle").first).to_contain_text("p99: ")
        expect(card(page, "Versions")).to_contain_text("100%")
        shoot(page, "function")
        assert page.goto(f"{origin}/fn/console-fn/").status == 404

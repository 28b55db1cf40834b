"""The live page, in headless Chromium, and what differs between browsers in Firefox too."""

import os
import re
import signal
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright
from selenium.webdriver import ActionChains, Keys

from baton_common.protocol.messages import ROLE_PATH
from tests.support.deployment import PATIENCE_S, Deployment, eventually, frozen
from tests.support.firefox import Firefox
from tests.support.models import save_reciting_model
from tests.support.programs import program
from tests.support.relay import Relay
from tests.support.reverse_proxy import ReverseProxy

KEY = "the-key"
MARKUP = "<img src=x onerror=alert(1)>"
CONTEXT = 12000
PHONE = {"viewport": {"width": 320, "height": 640}, "has_touch": True}
HURRY_THE_CLOCK = "{ let now = Date.now(); window.Date.now = () => (now += 100000); } 0"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
UNREACHABLE = "The master cannot be reached. Check that Baton is running and that you are connected."
CUT = "The connection to the master was lost, so this answer is incomplete."


@pytest.fixture(scope="module")
def cluster(cache_dir, tmp_path_factory):
    """After "!" its model says some markup, after "?" nothing, and after "." dots until the context is full."""
    folder = tmp_path_factory.mktemp("page")
    model = save_reciting_model(folder / "model", {"!": [MARKUP], "?": []}, [])
    with Deployment(model, folder, api_key=KEY) as cluster:
        limits = f"--max-model-len={CONTEXT}", f"--node-timeout={PATIENCE_S}"  # so a frozen node is not dropped
        cluster.master(f"--api-key={KEY}", f"--served-model-name={MARKUP}", *limits)
        for role in ("prefill", "decode", "decode"):
            cluster.node(role, unhurried=True)
        cluster.wait_for_nodes(3)
        yield cluster


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=1000 * PATIENCE_S)
    with sync_playwright() as playwright:
        path = program("chromium", "chromium-browser", "google-chrome")
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@contextmanager
def visiting(browser, url, *, may_fail=False, **device):
    """A page with the key, which was typed. It must ask only `url`, and log nothing but failed requests, if those."""
    with browser.new_context(**device) as context:
        page, complaints, urls = context.new_page(), [], []
        page.set_default_timeout(1000 * PATIENCE_S)
        page.on("console", lambda message: message.type in ("error", "warning") and complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(f"{url}/")
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type(f"{KEY}\n")
        expect(page.locator("main")).to_be_visible()
        yield page
    assert [each for each in complaints if not (may_fail and each.startswith("Failed to load resource"))] == []
    assert [each for each in urls if not each.startswith(f"{url}/")] == []


@pytest.fixture
def page(browser, cluster):
    with visiting(browser, cluster.url) as page:
        yield page


@pytest.fixture
def proxy(cluster):
    with ReverseProxy(cluster.url) as proxy:
        yield proxy


def without_prefill(cluster):
    """Holds back every new request before its first token."""
    return frozen(cluster.nodes("prefill")[0]["pid"])


def say(page, text):
    while not page.evaluate("document.activeElement.id == 'question'"):
        page.keyboard.press("Tab")
    page.keyboard.type(f"{text}\n")


def turns_sent_with(page, text):
    """Sends a message that has a short answer, and returns the conversation that the master got."""
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    return [each["content"] for each in sent.value.post_data_json["messages"]]


def turns_shown(page):
    return page.locator(".user, .words").all_text_contents()


def test_an_answer_carries_on_in_another_colour_when_its_node_is_killed(page, cluster):
    nodes, spans, state = page.locator(".node"), page.locator(".words span"), page.locator("#state")
    expect(nodes).to_have_count(3)
    expect(state).to_have_class("good")
    say(page, "Go on.")
    expect(spans).to_have_count(2)
    victim = next(node for node in cluster.nodes() if node["id"] == spans.last.get_attribute("title"))
    with without_prefill(cluster):
        os.kill(victim["pid"], signal.SIGKILL)
        expect(page.locator(".verdict").first).to_have_text("failing over")

    expect(nodes.filter(has_text=victim["id"])).to_contain_text("Gone")
    expect(state).to_have_text("2 nodes, 1 gone")
    expect(state).not_to_have_class("good")
    (prefill,), (survivor,) = cluster.nodes("prefill"), cluster.nodes("decode")
    expect(spans.last).to_have_attribute("title", survivor["id"])
    expect(spans.last).to_contain_text("." * 20)
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    expect(page.locator("#messages .problem")).to_have_count(0)

    painted = dict(spans.evaluate_all("all => all.map(span => [span.title, getComputedStyle(span).backgroundColor])"))
    assert list(painted) == [prefill["id"], victim["id"], survivor["id"]]
    assert len(set(painted.values())) == 3
    timeline = page.locator(".timeline").first
    expect(timeline).to_have_accessible_name(re.compile("queue.*prefill.*transfer.*decode.*failover.*decode"))
    for chart in ("#ttft-chart", "#itl-chart"):
        expect(page.locator(chart)).to_have_accessible_name(re.compile(r"median: \d"))

    cluster.node("decode", unhurried=True)
    expect(state).to_have_text("3 nodes")
    expect(page.locator("#nodes")).not_to_contain_text(victim["id"])


def test_what_a_client_or_the_model_wrote_stays_text_and_the_chat_has_a_history(page, cluster):
    cluster.http.post("/v1/completions", json={"prompt": "!"}, headers={"X-Request-Id": MARKUP})
    for turns in (1, 2):
        with page.expect_request("**/chat/completions") as sent:
            say(page, f"{MARKUP}!")
        expect(page.locator(".words")).to_have_text([MARKUP] * turns)
        expect(page.get_by_role("button", name="Send")).to_be_visible()
    assert [each["content"] for each in sent.value.post_data_json["messages"]] == [f"{MARKUP}!", MARKUP, f"{MARKUP}!"]
    expect(page.locator("#model")).to_have_text(MARKUP)
    expect(page.locator("#requests")).to_contain_text(MARKUP)
    expect(page.locator("img")).to_have_count(1)  # the logo


def test_it_fits_a_phone_and_follows_the_colour_scheme(page, cluster):
    cluster.http.post("/v1/completions", json={"prompt": "!"}, headers={"X-Request-Id": "x" * 256})
    page.set_viewport_size({"width": 320, "height": 640})
    page.reload()  # and the key is remembered
    expect(page.locator("#requests")).to_contain_text("x" * 256)
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    brightness = []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        brightness.append(sum(map(int, re.findall(r"\d+", colour))) / 3)
    assert brightness[0] > 200 > 50 > brightness[1]


def test_a_wrong_key_is_asked_for_again(browser, cluster):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(cluster.url)
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("That key was refused.")
        expect(page.locator("main")).to_be_hidden()


def test_a_double_click_sends_once_and_stops_once(page, cluster):
    box = page.get_by_label("Message")
    with without_prefill(cluster):
        box.fill("Twice!")
        page.get_by_role("button", name="Send").dblclick()
        expect(page.locator(".verdict").first).to_have_text("queued")
        page.get_by_role("button", name="Stop").dblclick()
        expect(box).to_have_value("Twice!")
        expect(page.locator("#messages")).to_be_empty()
        page.get_by_role("button", name="Send").dblclick()
    expect(page.locator(".user, .words")).to_have_text(["Twice!", MARKUP])


def test_the_turns_on_screen_are_those_that_the_model_gets(page, cluster):
    box = page.get_by_label("Message")
    with without_prefill(cluster):
        say(page, "Too soon!")
        box.fill("A draft")
        page.get_by_role("button", name="Stop").click()
        expect(box).to_have_value("Too soon!\nA draft")
    assert turns_shown(page) == []

    turns_sent_with(page, "Nothing?")
    expect(page.locator(".answer")).to_contain_text("The model gave an empty answer.")
    assert page.locator(".words").evaluate("words => getComputedStyle(words, '::before').content") == "none"
    assert turns_sent_with(page, "Again!") == turns_shown(page)[:-1] == ["Nothing?", "", "Again!"]


def test_escape_stops_an_answer_from_anywhere_and_it_says_so(page):
    say(page, "Go on.")
    expect(page.locator(".words")).to_contain_text("...")
    page.get_by_role("heading", name="Nodes").click()
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    expect(page.locator(".answer")).to_contain_text("Stopped.")


def test_a_full_context_points_to_a_new_chat(browser, cluster):
    with visiting(browser, cluster.url, may_fail=True) as page:
        box, alert = page.get_by_label("Message"), page.get_by_role("alert")
        turns_sent_with(page, "." * (CONTEXT - 12))
        expect(page.locator(".answer")).to_contain_text(re.compile("cut off.*New chat"))
        expect(page.locator(".answer").get_by_text("New chat")).to_be_in_viewport()

        turns_sent_with(page, "More!")
        expect(alert).to_contain_text("New chat")
        expect(box).to_have_value("More!")
        expect(page.locator(".user")).to_have_count(1)
        page.get_by_role("button", name="New chat").click()
        expect(alert).to_have_count(0)
        expect(box).to_have_value("More!")

        turns_sent_with(page, "." * CONTEXT)
        expect(alert).to_contain_text("Shorten it")
        assert turns_sent_with(page, "More!") == ["More!"]


def test_without_the_master_nothing_looks_live_and_an_answer_goes_on_if_it_is_back_soon(browser, cluster):
    with Relay(cluster.port) as relay, visiting(browser, relay.url, may_fail=True, **PHONE) as page:
        warning, panels = page.get_by_text("No answer from the master"), page.locator("#cluster, #recent")
        say(page, "Go on.")
        expect(page.locator(".words")).to_contain_text("...")
        expect(page.locator(".verdict").first).to_have_text("running")
        relay.__exit__()
        page.locator("#recent").scroll_into_view_if_needed()
        expect(warning).to_be_in_viewport()
        expect(panels.filter(has_text="running")).to_have_count(0)
        for panel in ("#figures", "#cluster", "#charts", "#recent"):
            expect(page.locator(panel)).to_have_css("filter", "grayscale(1)")
        expect(page.locator("#charts")).not_to_contain_text("now")
        assert page.evaluate("document.documentElement.scrollWidth") <= 320

        with Relay(cluster.port, port=relay.port):
            written = len(page.locator(".answer").inner_text())
            eventually(lambda: len(page.locator(".answer").inner_text()) > written + 20)
            expect(page.locator(".note")).to_have_count(0)
            expect(warning).to_have_count(0)
            expect(page.locator("#cluster")).to_contain_text("running")
            expect(page.locator("#cluster")).to_have_css("filter", "none")

        page.evaluate(HURRY_THE_CLOCK)
        expect(page.locator(".answer")).to_contain_text(CUT)
        turns_sent_with(page, "Hello!")
        expect(page.locator("#chat").get_by_role("alert")).to_have_text(UNREACHABLE)
        expect(page.get_by_label("Message")).to_have_value("Hello!")


@pytest.mark.slow
def test_a_master_that_hangs_is_noticed_before_the_request_to_it_fails(browser, cluster):
    with Relay(cluster.port) as relay, visiting(browser, relay.url) as page:
        page.evaluate("AbortSignal.timeout = () => undefined; 0")
        with relay.holding():
            expect(page.locator("#state")).to_contain_text("No answer from the master")
        expect(page.locator("#state")).to_have_class("good")


def test_the_header_is_green_only_while_the_cluster_is_whole(page, cluster):
    def with_a_silent_kv_port(route):
        described = route.fetch().json()
        described["nodes"][0]["kv_reachable"] = False
        route.fulfill(json=described)

    state, (prefill,) = page.locator("#state"), cluster.nodes("prefill")
    cluster.http.post(ROLE_PATH, json={"node": prefill["id"], "role": "decode"}).raise_for_status()
    try:
        expect(state).to_contain_text("no prefill node")
        expect(state).not_to_have_class("good")
    finally:
        cluster.http.post(ROLE_PATH, json={"node": prefill["id"], "role": "prefill"}).raise_for_status()

    page.route("**/cluster", with_a_silent_kv_port)
    expect(page.locator(".node", has_text="KV port does not answer")).to_contain_text(cluster.nodes()[0]["id"])
    expect(state).to_contain_text("1 unreachable")
    expect(state).not_to_have_class("good")
    page.unroute_all(behavior="wait")


def test_a_master_that_takes_no_requests_says_why(browser, deployment):
    deployment.master(f"--api-key={KEY}")
    eventually(lambda: "listening" in deployment.processes[0].log)
    with visiting(browser, deployment.url, may_fail=True) as page:
        expect(page.locator("header")).to_contain_text("The cluster has no prefill node and no decode node.")
        expect(page.locator("#state")).to_have_class("bad")


def test_a_timeline_opens_by_keyboard_and_by_touch_and_stays_while_it_is_read(browser, cluster):
    with visiting(browser, cluster.url, **PHONE) as page:
        say(page, "Go on.")
        expect(page.locator(".verdict").first).to_have_text("running")
        for _ in ("Send", "the newest request"):
            page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        row = page.locator(".request", has=page.locator(":focus"))
        decoding = row.get_by_text("decode on decode-")
        expect(decoding).to_be_visible()
        expect(decoding).not_to_have_text(decoding.inner_text())  # it goes on, and keeps the focus

        page.keyboard.press("Escape")
        expect(row.locator(".verdict")).not_to_have_text("running")
        for number in range(30):
            cluster.http.post("/v1/completions", json={}, headers={"X-Request-Id": f"refused-{number}"})
        refused = page.locator(".request", has_text="refused-29")
        refused.wait_for()
        expect(decoding).to_be_visible()

        refused.tap()
        expect(refused.get_by_text("invalid_value")).to_be_visible()


def test_it_works_under_a_proxys_prefix_and_explains_the_proxys_errors(browser, proxy):
    with visiting(browser, proxy.url, may_fail=True) as page:
        turns_sent_with(page, "Hello!")
        assert turns_shown(page) == ["Hello!", MARKUP]
        for status in (502, 401, 200):  # the master is down, or the proxy wants a login of its own
            proxy.status = status
            turns_sent_with(page, "Again!")
            expect(page.locator("#chat").get_by_role("alert")).to_contain_text(re.compile(f"{status}.*proxy"))
            expect(page.locator("#trouble")).to_contain_text(re.compile(f"{status}.*proxy"))


def test_a_proxys_prefix_needs_no_last_slash(browser, proxy):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(proxy.url, wait_until="commit")
        expect(page.get_by_label("API key")).to_be_focused()


@pytest.fixture(scope="module")
def firefox():
    with Firefox() as firefox:
        yield firefox


def test_in_firefox_the_chat_and_the_timelines_work_and_a_lost_master_is_explained(firefox, cluster):
    with Relay(cluster.port) as relay:
        firefox.visit(relay.url, KEY)
        firefox.wait_for("#nodes", "prefill on")
        firefox.find("#question").send_keys("Go on.")
        ActionChains(firefox).double_click(firefox.find("#send")).perform()
        firefox.wait_for(".words", "...")
        firefox.wait_for(".verdict", "running")
        firefox.press(Keys.TAB, Keys.ENTER)
        firefox.wait_for(".request", "decode on decode-")
    firefox.execute_script(HURRY_THE_CLOCK)
    firefox.wait_for(".answer", CUT)
    firefox.wait_for("#state", "No answer from the master")
    firefox.wait_for(".verdict", "unknown")
    firefox.find("#question").send_keys("Hello!", Keys.ENTER)
    firefox.wait_for("#chat", UNREACHABLE)


@pytest.mark.slow
def test_in_firefox_escape_stops_before_and_after_the_first_word_and_a_full_context_is_explained(firefox, cluster):
    firefox.visit(cluster.url, KEY)
    box = firefox.find("#question")
    with without_prefill(cluster):
        box.send_keys("Go on.", Keys.ENTER)
        firefox.wait_for(".verdict", "queued")
        firefox.find("h1").click()
        firefox.press(Keys.ESCAPE)
        eventually(lambda: box.get_property("value") == "Go on.")
    box.send_keys(Keys.ENTER)
    firefox.wait_for(".words", "...")
    firefox.press(Keys.TAB, Keys.ESCAPE)
    firefox.wait_for(".answer", "Stopped.")
    firefox.execute_script("arguments[0].value = arguments[1]", box, "." * (CONTEXT - 12))
    box.send_keys(Keys.ENTER)
    firefox.wait_for("#chat [role=alert]", "New chat")


def test_in_firefox_it_works_under_a_proxys_prefix(firefox, proxy):
    firefox.visit(proxy.url, KEY)
    firefox.find("#question").send_keys("Hello!", Keys.ENTER)
    firefox.wait_for(".words", MARKUP)

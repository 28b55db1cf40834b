"""The live page, in headless Chromium."""

import os
import re
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.deployment import PATIENCE_S, Deployment
from tests.support.models import save_reciting_model
from tests.support.programs import program

KEY = "the-key"
MARKUP = "<img src=x onerror=alert(1)>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def cluster(cache_dir, tmp_path_factory):
    """After "!" its model says some markup, and after "." dots for ever."""
    folder = tmp_path_factory.mktemp("page")
    with Deployment(save_reciting_model(folder / "model", {"!": [MARKUP]}, []), folder, api_key=KEY) as cluster:
        cluster.master(f"--api-key={KEY}", f"--served-model-name={MARKUP}")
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


@pytest.fixture
def page(browser, cluster):
    """It has the key, which was typed. Its console must stay clean, and it must ask only the master."""
    with browser.new_context() as context:
        page, complaints, urls = context.new_page(), [], []
        page.set_default_timeout(1000 * PATIENCE_S)
        page.on("console", lambda message: message.type in ("error", "warning") and complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda request: urls.append(request.url))
        page.goto(cluster.url)
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type(f"{KEY}\n")
        expect(page.locator("main")).to_be_visible()
        yield page
    assert complaints == []
    assert [url for url in urls if not url.startswith(f"{cluster.url}/")] == []


def say(page, text):
    while not page.evaluate("document.activeElement.id == 'question'"):
        page.keyboard.press("Tab")
    page.keyboard.type(f"{text}\n")


def test_an_answer_carries_on_in_another_colour_when_its_node_is_killed(page, cluster):
    nodes, spans = page.locator(".node"), page.locator(".words span")
    expect(nodes).to_have_count(3)
    say(page, "Go on.")
    expect(spans).to_have_count(2)
    victim = next(node for node in cluster.nodes() if node["id"] == spans.last.get_attribute("title"))
    os.kill(victim["pid"], signal.SIGKILL)

    expect(nodes).to_have_count(2)
    expect(page.locator("#nodes")).not_to_contain_text(victim["id"])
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

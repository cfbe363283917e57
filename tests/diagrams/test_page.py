"""The HTML page, in a real headless Chromium."""

import itertools
import os
import re
import shutil

import pytest
import torch
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin
from torch import nn

import graphmod as gm
from tests.diagrams.models import residual, tangle, unrolled
from tests.diagrams.test_drawing import AWKWARD, annotated
from viz import gallery

FLAGS = """
    --headless --window-size=1400,1400 --disable-gpu --disable-dev-shm-usage --disable-quic --no-first-run
    --disable-background-networking --disable-component-update --disable-sync
"""


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not program or not driver:
        pytest.skip("needs chromium and chromedriver on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium then refuses to start in its sandbox.
    for flag in FLAGS.split() + ["--no-sandbox"] * as_root:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as started:
        started.set_network_conditions(offline=True, latency=0, throughput=0)
        yield started


class Page:
    def __init__(self, browser):
        self.browser = browser

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def each(self, selector, expression="node.textContent"):
        return self.browser.execute_script(
            f"return [...document.querySelectorAll(arguments[0])].map(node => {expression})", selector
        )

    def part(self, path):
        """A card, or the heading of a box."""
        return self.find(f"[title^='{path} (']")

    def toggle(self, path):
        self.part(path).find_element("css selector", ".toggle").click()

    @property
    def titles(self):
        return self.each(".card > .name")

    def areas(self, selector):
        return self.each(selector, "['left', 'top', 'right', 'bottom'].map(side => node.getBoundingClientRect()[side])")

    def in_sight(self, selector):
        (left, top, right, bottom), found = self.areas("#window")[0], self.areas(selector)
        return found and all(left <= a and top <= b and c <= right and d <= bottom for a, b, c, d in found)


@pytest.fixture
def show(browser, tmp_path):
    def open_page(subject, **options):
        gm.draw(subject, path := tmp_path / f"{len(list(tmp_path.iterdir()))}.html", **options)
        browser.get(path.as_uri())
        return Page(browser)

    yield open_page
    assert browser.get_log("browser") == []


def test_the_file_refers_to_nothing_outside(tmp_path):
    gm.draw(gallery.three_inputs(), tmp_path / "a.html")
    assert not re.search(r"\bsrc=|<link|@import|url\(", (tmp_path / "a.html").read_text(encoding="utf-8"))


def test_the_views_switch_and_keep_the_selection(show):
    page = show(gallery.three_inputs())
    assert {"a", "left", "output"} <= set(page.titles) and not page.find("[data-view=timeline]").is_displayed()
    page.part("left").click()
    page.find("[data-view=backward]").click()
    assert {"gradInput a", "Σ", "gradOutput"} <= set(page.titles) and "output" not in page.titles
    assert "∂ weight [5, 20]" in page.find("#details").text
    page.find("[data-view=both]").click()
    assert page.titles.count("left") == 2 and page.each("[aria-pressed=true]") == ["Both"]


def test_a_click_shows_details_that_lead_on(show):
    page = show(gallery.three_inputs())
    assert not page.find("#details").is_displayed()
    page.part("left").click()
    details = page.find("#details").text
    assert all(
        words in details for words in ("gallery.py:", "Linear 20 → 5", "weight [5, 20], cpu", "float32[batch, 20]")
    )
    assert page.each("#details a") == ["join_table", "joined"]
    page.find("#details a").click()
    assert page.each(".selected > .name") == page.each("#details h2") == ["join_table"]
    ActionChains(page.browser).send_keys(Keys.ESCAPE).perform()
    assert not page.find("#details").is_displayed()


def test_each_box_closes_and_opens_where_it_is(show):
    page = show(gallery.three_inputs())
    everything, before = page.titles, page.part("trunk.module.0").rect
    page.toggle("trunk.module.0")
    assert len(page.titles) == len(everything) - 1 and "320 parameters" in page.part("trunk.module.0").text
    assert page.part("trunk.module.0").rect["y"] == pytest.approx(before["y"], abs=1)
    page.toggle("trunk.module.0")
    assert page.titles == everything
    page.find("#close").click()
    assert "trunk" in page.titles and not page.each(".heading")
    page.find("#open").click()
    assert "module" in page.titles and page.each(".heading > .name") == ["trunk"]
    assert "trunk" in show(gallery.three_inputs(), depth=0).titles


def test_dragging_pans_and_the_wheel_zooms_about_the_pointer(show):
    page = show(gallery.lstm_cell())
    card = page.part("gates")
    ((left, top, right, bottom),) = page.areas("[title^='gates (']")
    ActionChains(page.browser).click_and_hold(card).move_by_offset(40, 30).move_by_offset(30, 20).release().perform()
    assert page.areas("[title^='gates (']")[0][:2] == pytest.approx([left + 70, top + 50], abs=1)
    assert not page.each(".selected")
    ActionChains(page.browser).scroll_from_origin(ScrollOrigin.from_element(card), 0, -400).pause(0.2).perform()
    ((a, b, c, d),) = page.areas("[title^='gates (']")
    assert c - a > 1.5 * (right - left)
    assert [(a + c) / 2, (b + d) / 2] == pytest.approx([(left + right) / 2 + 70, (top + bottom) / 2 + 50], abs=3)
    page.find("#in").click()
    assert not page.in_sight(".card")
    page.find("#fit").click()
    assert page.in_sight(".card")


def test_search_opens_boxes_and_steps_through_the_matches(show):
    page = show(gallery.three_inputs(), depth=0)
    page.find("#search").send_keys("linear")
    assert page.find("#found").text == "1 of 4" and "trunk.module.0.0" in page.find("#details").text
    page.find("#search").send_keys(Keys.ENTER, Keys.ENTER)
    assert page.each(".selected > .name") == ["left"] and len(page.each(".match")) == 4 and page.in_sight(".selected")
    page.find("#search").send_keys("?")
    assert page.find("#found").text == "no match" and not page.each(".match")


def test_repeats_unfold_by_a_click_or_for_a_search(show):
    page = show(unrolled(30))
    assert len(page.titles) == 9
    page.find("#repeats").click()
    assert len(page.titles) == 30 * 5 + 4
    page.find("#repeats").click()
    page.find("#search").send_keys("tanh_17")
    assert page.each(".selected > .name") == ["tanh_17"] and page.in_sight(".selected")


def test_any_node_of_a_large_graph_can_be_found(show):
    page = show(tangle(1500, 5))
    assert len(page.titles) < 30
    page.find("#search").send_keys("mul_200")
    assert page.each(".selected > .name") == ["mul_200"] and page.in_sight(".selected") and len(page.titles) < 400


def test_a_button_leads_to_the_first_nan(show):
    page = show(gallery.nan_hunt())
    page.find("#alarm").click()
    assert page.each("[aria-pressed=true]") == ["Backward"] and page.each(".selected.alarmed > .name") == ["distance"]
    assert not show(residual(1).run(torch.randn(2, 4))).find("#alarm").is_displayed()


def test_a_plan_has_its_legend_and_timeline(show):
    graph = residual(4, 256)
    plan = gm.plan(graph, (torch.empty(64, 256),), hardware=gm.Hardware(devices=2), strategy="pipeline", microbatches=2)
    page = show(graph, plan=plan, view="timeline")
    assert "peak memory" in page.each("#stage text") and page.in_sight("#stage svg")
    page.find("[data-view=forward]").click()
    assert page.each("#legend .chip") == ["cuda:0", "cuda:1"] and "send 64.0 KiB" in page.each(".move")


def test_users_words_stay_text(show):
    attacks = [
        "</script><script>document.title='x'</script>",
        "<img src=x onerror=alert(1)>",
        "<!--<script>",
        "{{data}}",
    ]
    text = " ".join([*AWKWARD, *attacks, "\u2028"])
    page, spelled = show(annotated(text)), text.replace("\u2028", "\\u2028")
    assert page.each("h1") == page.each("title") == [spelled] and page.titles[1] == spelled
    page.find("#search").send_keys("<b>bold")
    assert page.each("#details h2") == [spelled] and page.each("#details .remark") == [spelled]
    assert len(page.each("script")) == 2 and not page.each("img, b")


def nested():
    x = gm.Input(4)
    return gm.Graph(x, (x >> residual(2) >> gm.Concat(1, residual(9), nn.Linear(4, 4)))[:, :4] * x)


@pytest.mark.parametrize("make", [gallery.three_inputs, gallery.lstm_cell, lambda: unrolled(20), nested])
def test_no_words_overlap_and_none_lie_on_a_border(show, make):
    page = show(make(), view="both")
    words = page.areas(".card, .label, .heading")
    sides = [
        side
        for a, b, c, d in page.areas(".box:not(.card)")
        for side in [(a, b, a, d), (c, b, c, d), (a, b, c, b), (a, d, c, d)]
    ]
    for one, other in [*itertools.combinations(words, 2), *itertools.product(words, sides)]:
        assert not (one[0] < other[2] and other[0] < one[2] and one[1] < other[3] and other[1] < one[3])

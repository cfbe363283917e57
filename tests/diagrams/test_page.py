"""The HTML page, in a real headless Chromium."""

import dataclasses
import itertools
import os
import random
import re
import shutil

import pytest
import torch
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin
from torch import nn

import graphmod as gm
from benchmarks.workloads import GPT
from graphmod.diagrams.backward import Backward
from graphmod.diagrams.closing import collapse
from graphmod.diagrams.forward import Forward
from graphmod.diagrams.model import Box
from graphmod.diagrams.page import _Outline
from graphmod.diagrams.repeats import fold_repeats
from graphmod.text import format_bytes
from tests.diagrams import models
from tests.diagrams.models import residual, tangle, unrolled
from tests.diagrams.scene import Scene
from tests.diagrams.test_drawing import AWKWARD, annotated
from tests.support import seated
from tests.sweeps import LONG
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
    def __init__(self, browser, drawing=None):
        self.browser, self.drawing = browser, drawing

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def each(self, selector, expression="node.textContent"):
        return self.browser.execute_script(
            f"return [...document.querySelectorAll(arguments[0])].map(node => {expression})", selector
        )

    def part(self, path):
        """A card, or the heading of a box."""
        return self.find(f"[title='{path}'], [title^='{path} ('], [title^='{path}, and ']")

    def run(self, script, *args):
        return self.browser.execute_script(script, *args)

    def press(self, selector):
        """Quicker than a real click, and it reaches what is out of sight."""
        self.run("document.querySelector(arguments[0]).click()", selector)

    def paste(self, text):
        """Returns the dotted name of what the search selects."""
        script = "byId('search').value = arguments[0]; byId('search').dispatchEvent(new Event('input'));"
        found = self.run(f"{script} return itemAt(state.selected)?.face.title", text)
        return found and re.split(r" \(|, and ", found)[0]

    @property
    def details(self):
        return self.each("#facts > :not(.chips)")

    def touch(self, *strokes):
        """Each stroke is where the fingers are, as they come down and then move."""
        kinds = ["touchStart", *["touchMove"] * (len(strokes) - 1), "touchEnd"]
        for kind, fingers in zip(kinds, [*strokes, []], strict=True):
            points = [{"x": x, "y": y, "id": finger} for finger, (x, y) in enumerate(fingers)]
            self.browser.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

    def tap(self, selector):
        left, top, right, bottom = self.areas(selector)[0]
        self.touch([((left + right) / 2, (top + bottom) / 2)])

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
        drawing = gm.draw(subject, path := tmp_path / f"{len(list(tmp_path.iterdir()))}.html", **options)
        browser.get(path.as_uri())
        return Page(browser, drawing)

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


def differentiated(graph, *inputs):
    run = graph.run(*inputs)
    run.backward(torch.ones_like(run.output))
    return run


def two_stages():
    """A box on one worker sends two values of 32 KiB, and a mask of 8 KiB, to a box on another."""
    x = gm.Input(128, name="x")
    a, b = (x >> nn.Linear(128, 128)).annotate("first.linear"), x.tanh().annotate("first.tanh")
    mask = (x > 0).annotate("first.gt")
    graph = gm.Graph(x, ((a * b).annotate("second.product") * mask).annotate("second.masked"))
    seats = {"first.linear": (0,), "first.tanh": (0,), "first.gt": (0,), ...: (1,)}
    return seated(graph, ["cpu", "cpu"], seats).run(torch.randn(64, 128, requires_grad=True))


def test_an_edge_between_closed_boxes_totals_what_is_sent(show):
    page = show(run := two_stages(), view="both")
    assert sorted(page.each(".forward .move")) == ["send 32.0 KiB", "send 32.0 KiB", "send 8.0 KiB"]
    page.press("#close")
    assert page.each(".forward .move") == ["send 72.0 KiB"]
    assert page.each(".backward .move") == ["send 64.0 KiB"]  # The mask has no gradient.
    assert Scene(run, depth=0).between("first", "second").lines[-1] == "send 72.0 KiB"
    assert_agrees_with_still_pictures(page)


@pytest.fixture(scope="module")
def gpt():
    model, ids = GPT(48, words=64), torch.randint(64, (8, 16))
    graph = gm.from_module(model, (ids,))
    return model, graph, gm.plan(graph, (ids,), hardware=gm.Hardware(devices=2), strategy="pipeline", microbatches=2)


def size_of(module):
    return sum(weight.numel() for weight in module.parameters())


def test_a_gpt_has_its_own_numbers_neighbours_and_names_when_folded(show, gpt):
    model, graph, plan = gpt
    page = show(graph, plan=plan, depth=9)
    page.press("[title='blocks.0'] .toggle")
    words = page.each("[title^='blocks.0, and '] .line")
    copies = next(int(line.split()[1]) for line in words if line.endswith("in a row"))
    assert size_of(model.blocks[0]) == 28_272
    assert {"28,272 parameters each", f"{28_272 * copies:,} parameters in all"} <= set(words)
    page.press("[data-view=backward]")
    assert "∂ 28,272 parameters each" in page.each("[title^='blocks.0, and '] .line")
    page.press("[data-view=forward]")

    page.press("[title^='norm (']")
    assert page.each("#details a") == ["blocks.11.add_1", "head"]
    page.press("#details a")
    assert page.details[1].startswith("blocks.11.add_1 (") and page.in_sight(".selected")
    page.press("#repeats")
    assert page.paste("blocks.11.norm") == "blocks.11.norm1" and page.each("#found") == ["1 of 2"]
    assert page.each("#details a") == ["blocks.10.add_1", "blocks.11.qkv"]
    assert page.paste("") is None and "Fold repeats" in page.each("[aria-pressed=true]")

    mlp = model.blocks[3].mlp
    assert page.paste("blocks.3.mlp") == "blocks.3.mlp" and f"{size_of(mlp):,} parameters" in page.details
    listed = [line.split()[0] for line in page.details[page.details.index("Parameters") + 1 :]]
    assert listed == [name for name, _ in mlp.named_parameters("blocks.3.mlp")]
    assert page.paste("blocks.3.mlp.0") and page.details[1].startswith("blocks.3.mlp.0 (workloads.py:")
    assert page.details[-1] == "blocks.3.mlp.0.bias [192]"  # It is on the CPU now, but not in the plan.

    assert page.paste("Blocks.9.QKV.bias") == "blocks.9.qkv" and page.paste("head.weight") == "tokens"
    assert page.paste("CUDA:1") == next(node.name for node in plan.nodes if node.workers == (1,))
    send = next(each for each in plan.transfers if each.kind == "send" and each.sources == (0,))
    assert page.paste(f"send {format_bytes(send.bytes)}") == send.reader and page.each(".sought")


@pytest.mark.parametrize("seed", range(12 if LONG else 2))
def test_a_node_is_at_the_same_height_in_both_views(show, seed):
    page = show(models.nested(seed), view="both")
    forward, backward = (
        [(top + bottom) / 2 for _, top, _, bottom in page.areas(f".{view} .card:not(.sum)")]
        for view in ("forward", "backward")
    )
    assert page.each(".sum") and forward == pytest.approx(backward, abs=1)


def test_a_sum_comes_after_the_box_that_holds_its_maker(show):
    page = show(gallery.three_inputs(), view="backward")
    assert page.areas(".sum")[0][1] > max(bottom for *_, bottom in page.areas(".box"))


def test_both_views_have_their_own_details_and_are_searched(show):
    x, y = gm.Input(4), gm.Input(4)
    run = differentiated(gm.Graph([x, y], x * y.tanh() * y), torch.randn(3, 4), torch.randn(3, 4))
    page = show(run, view="both")
    page.find(".backward [title^='input_1 (']").click()
    assert page.details[0] == "gradInput input_1" and f"norm {run.grad(y).norm():.3g}" in page.details
    assert page.each("#details a") == ["tanh", "mul_1"] and page.details[-3] == "Sum of all gradients"
    assert page.each(".selected > .name") == ["gradInput input_1"] and page.each(".twin > .name") == ["input_1"]
    for view in ("both", "forward"):
        page.press(f"[data-view={view}]")
        assert page.paste("gradinput") == "input" and page.each(".match > .name") == [
            "gradInput input",
            "gradInput input_1",
        ]


def test_details_list_each_read_and_the_real_ends_of_a_sum(show):
    x, z = gm.Input(4, name="x"), gm.Input(4)
    pair = (x >> gm.Graph(z, [inner := z >> residual(6), inner.sin()])).annotate("pair")
    run = differentiated(gm.Graph(x, torch.addcmul(pair[1], first := pair[0], first)), torch.randn(3, 4))
    page = show(run, depth=9)
    page.paste("addcmul")
    assert [line for line in page.details if ": " in line] == [f"{place}: float32[3, 4]" for place in range(3)]
    page.paste("pair.nested.dense0")
    assert page.each("#details a")[1] == "pair.nested.add … pair.nested.add_4 (5 copies)"

    page.press("[data-view=backward]")
    page.press(".sum[title$='of pair.nested.add … pair.nested.add_5']")
    assert page.each("#details a") == ["pair.nested.add_5", "pair.sin", "getitem_1"]
    assert page.details[:2] == ["Σ", "Gives gradients to"]
    page.press("[title^='pair (']")
    summed = page.details[page.details.index("Sum of all gradients at") + 1 :]
    assert summed[:3] == ["pair.nested.add_5", "float32[3, 4]", f"norm {run.grad('pair.nested.add_5').norm():.3g}"]


def test_a_device_is_not_found_in_a_longer_number(show):
    x = gm.Input(4)
    graph = gm.Graph(x, x.sin().cos().tanh())
    page = show(seated(graph, ["cpu"] * 12, [(10,), (1,), (11,)]))
    assert page.paste("CPU #1") == "cos" and page.each("#found") == ["1 of 1"]
    assert page.paste("#1") and page.each("#found") == ["1 of 3"]


def test_a_failure_leads_to_its_node_and_what_that_received(browser, tmp_path):
    x = gm.Input(4)
    graph, path = gm.Graph(x, (-x.exp()).log().tanh()), tmp_path / "failure.html"
    with pytest.raises(FloatingPointError) as caught, gm.debug(graph, path, check_finite=True):
        graph(torch.randn(8, 4))
    assert caught.value.__notes__[0].endswith("received: float32[8, 4] on cpu")
    browser.get(path.as_uri())
    (page := Page(browser)).press("#alarm")
    assert page.details[0] == "log" and "FloatingPointError: the result holds NaN." in page.details
    assert page.each("#details a") == ["neg", "tanh"]


def test_the_fault_is_shown_at_its_cause_from_any_view(show):
    graph = residual(12)
    graph.dense5.weight.data[0, 0] = torch.nan
    page = show(differentiated(graph, torch.randn(3, 4)), view="backward")
    for view in ("backward", "both"):
        page.press(f"[data-view={view}]")
        page.press("#alarm")
        assert page.each(".forward .selected.alarmed > .name") == ["dense5"] and page.in_sight(".selected")
        assert "dense5.weight [4, 4], cpu, holds NaN, gradient holds NaN" in page.details
        page.press("#alarm")
        assert "first NaN in backward, after the NaN in forward at dense5" in page.each(".backward .selected .alarm")


def test_names_in_any_script_show_as_they_are_and_are_found_however_typed(show):
    typed = {
        "隐藏\u3000层": ["隐藏 层", "隐藏\u3000层"],
        "couche\xa0cachée": ["COUCHE CACHE\u0301E", r"couche\xa0cach"],
        "שכבה\u200f 1": ["שכבה 1", "שכבה\u200f 1"],
        "Straße": ["STRASSE", "\uff53\uff54\uff52\uff41\u1e9e"],
        "ΟΔΟΣ İÇ": ["οδος iç", "οδοσ"],
    }
    x = hidden = gm.Input(2)
    for name in typed:
        hidden = hidden.tanh().annotate(name)
    page = show(gm.Graph(x, hidden))
    assert page.titles[1:-1] == list(typed)
    for name, queries in typed.items():
        assert [page.paste(query) for query in queries] == [name] * 2


def test_the_keyboard_reaches_everything_and_keeps_its_place(show):
    page = show(gallery.three_inputs())

    def after(*keys):
        ActionChains(page.browser).send_keys(*keys).perform()
        return page.run("const it = document.activeElement; return it.ariaLabel ?? it.title")

    assert after("/", "left", Keys.ESCAPE).startswith("left (") and page.each("#search", "node.value") == [""]
    before = page.areas("#stage")
    after("-")
    assert page.areas("#stage") != before and page.each("#search", "node.value") == [""]
    assert after("/", "trunk", Keys.ESCAPE, Keys.TAB, Keys.ENTER) == "Open trunk"
    assert after(Keys.SPACE) == "Close trunk"
    assert after(Keys.TAB, Keys.ENTER).startswith("trunk.module (") and page.details[0] == "module"


def test_a_tall_graph_fits_whole_and_the_details_never_hide_their_node(show):
    page = show(residual(100), fold=False, depth=9)
    page.run("byId('window').style.height = '400px'")
    page.press("#fit")
    assert len(page.titles) == 302 and page.in_sight("#stage") and page.run("return camera.scale") < 0.02
    page.paste("dense70")
    page.run("dismiss(); camera.move(innerWidth / 2 - 120, 0)")
    page.part("dense70").click()
    assert page.details[0] == "dense70" and page.in_sight(".selected")


@pytest.fixture
def phone(browser):
    screen = {"width": 375, "height": 667, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": True})
    yield
    browser.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": False})
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_on_a_phone_fingers_pan_zoom_and_open_and_close_the_details(phone, show):
    page = show(gallery.lstm_cell())
    assert page.run("return document.documentElement.scrollWidth") == 375
    page.press("#fit")
    card = "[title^='next_h (']"
    page.tap(card)
    page.browser.implicitly_wait(2)  # A tap becomes a click a little later.
    assert page.find(".selected").text.startswith("next_h") and page.in_sight(".selected")
    page.tap("#dismiss")
    assert page.find("#details[hidden]")
    page.browser.implicitly_wait(0)

    ((left, top, right, bottom),) = page.areas(card)
    x, y = (left + right) / 2, (top + bottom) / 2
    page.touch([(x - 20, y), (x + 20, y)], [(x - 40, y - 30), (x + 40, y - 30)], [(x - 60, y - 50), (x + 60, y - 50)])
    ((a, b, c, d),) = page.areas(card)
    assert (c - a) / (right - left) == pytest.approx(3, rel=0.03)
    assert [(a + c) / 2, (b + d) / 2] == pytest.approx([x, y - 50], abs=3)
    page.touch([(x, y - 50)], [(x + 30, y - 70)], [(x + 40, y - 90)])
    assert page.areas(card)[0][:2] == pytest.approx([a + 40, b - 40], abs=1) and not page.each(".selected")


def layered():
    """Repeats within repeats, with a shared layer, a mask that all read, a skip, and a box with two results."""
    x, shared = gm.Input(4, name="x"), nn.Linear(4, 4)
    hidden, mask, z = x >> shared, x > 0, gm.Input(4)
    for index in range(4):
        pair = (hidden >> gm.Graph(z, [inner := z >> residual(4), inner * inner + z])).annotate(f"part.{index}.pair")
        hidden = ((pair[0] * mask + pair[1] * pair[0]).tanh() >> shared).annotate(f"part.{index}.out")
    return gm.Graph(x, hidden + x)


def staged():
    """Stages cut through the repeats, in the middle of a copy too, and the last is data-parallel."""
    seats = [(0,)] * 13 + [(1,)] * 11 + [(2, 3)] * 12
    return differentiated(seated(residual(12), ["cpu"] * 4, seats), torch.randn(8, 4))


SUBJECTS = {
    "stages": staged,
    "run": lambda: differentiated(layered(), torch.randn(3, 4)),
    "loop": lambda: differentiated(unrolled(12), torch.randn(2, 12, 3), torch.randn(2, 4)),
    "table": lambda: differentiated(gallery.three_inputs(), *torch.randn(8, 40).split([20, 10, 10], 1)),
    "groups": lambda: tangle(500, 6),
}
SHOWN = """
    const [fold, closed] = arguments;
    const texts = node => [...node?.querySelectorAll(".line") ?? []].map(each => each.textContent);
    Object.assign(state, { view: "both", fold });
    state.closed = new Set(closed.map(key => parts()[key]));
    draw();
    return scenes.map(scene => [
      [...scene.shown.values()].filter(item => !item.items).map(item => [item.face.title, ...texts(item.face)]),
      scene.edges.map(edge => [edge.maker.face.title, edge.reader.face.title, ...texts(edge.label?.face)]),
    ]);
"""


def assert_agrees_with_still_pictures(page):
    whole, chance, trials = page.drawing._diagram, random.Random(0), 20 if LONG else 2
    for diagram in [whole] if (folded := fold_repeats(whole)) is whole else [whole, folded]:
        outline = _Outline(diagram)
        boxes = [part for part in outline.parts if isinstance(part, Box)]
        for trial in range(trials):
            for box in boxes:
                box.closed = chance.random() < (trial + 1) / (trials + 1)
            closed = [outline.places[box] for box in boxes if box.closed]
            still = dataclasses.replace(outline.diagram, parts=collapse(outline.diagram.parts))
            shown = page.run(SHOWN, diagram is not whole, closed)
            for view, (cards, edges) in zip((Forward, Backward), shown, strict=True):
                picture = view(still).picture
                names = [card.tooltip for card in picture.cards]
                assert sorted(cards) == sorted([card.tooltip, *texts(card)] for card in picture.cards)
                assert sorted(edges) == sorted([names[a.maker], names[a.reader], *texts(a)] for a in picture.arrows)


def texts(item):
    return [line.text for line in item.lines]


@pytest.mark.parametrize("name", list(SUBJECTS)[: None if LONG else 3])
def test_whichever_boxes_are_closed_the_page_says_what_a_still_picture_says(show, name):
    assert_agrees_with_still_pictures(show(SUBJECTS[name]()))

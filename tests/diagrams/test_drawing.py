import copy
import os
import random
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import graphmod as gm
from graphmod.diagrams import draw, summary
from tests.diagrams.scene import Scene
from viz import gallery

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("suffix", "start"),
    [("svg", b"<?xml"), ("PNG", b"\x89PNG"), ("pdf", b"%PDF"), ("dot", b"digraph"), ("html", b"<!DOCTYPE html>")],
)
def test_the_suffix_gives_the_format_and_the_same_graph_the_same_file(tmp_path, suffix, start):
    files = [tmp_path / f"{name}.{suffix}" for name in ("one", "zwei ü")]
    draw(gallery.three_inputs(), files[0], view="both")
    draw(gallery.three_inputs(), view="both").save(str(files[1]))
    assert files[0].read_bytes().startswith(start)
    assert files[0].read_bytes() == files[1].read_bytes()
    assert b"CreationDate" not in files[0].read_bytes()
    assert sorted(tmp_path.iterdir()) == files


def test_another_process_gives_the_same_dot_and_imports_the_libraries_only_to_draw():
    script = (
        "import sys; from viz import gallery; from graphmod.diagrams import draw, summary\n"
        "graph = gallery.three_inputs(); summary(graph)\n"
        "assert not {'graphviz', 'pygraphviz'} & set(sys.modules)\n"
        "sys.stdout.buffer.write(draw(graph, view='both').source.encode())"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, check=True)
    assert done.stdout.decode() == draw(gallery.three_inputs(), view="both").source


@pytest.mark.parametrize(
    ("path", "options", "error", "words"),
    [
        ("a.jpeg", {}, ValueError, "suffix '.jpeg' is unknown"),
        ("a", {}, ValueError, "no suffix"),
        ("missing/a.svg", {}, FileNotFoundError, "missing' does not exist"),
        ("a.svg", {"view": "sideways"}, ValueError, "'sideways' is unknown"),
        ("a.svg", {"view": "timeline"}, ValueError, "ReLU has no plan"),
        ("a.svg", {"style": "tiny"}, ValueError, "'tiny' is unknown. Use 'detailed' or 'compact'"),
        ("a.svg", {"direction": None}, ValueError, "None is unknown. Use 'down', 'right' or 'up'"),
        ("a.html", {"style": "compact"}, ValueError, "HTML page has only"),
        ("a.html", {"direction": "right"}, ValueError, "HTML page has only"),
        ("a.svg", {"view": "timeline", "direction": "up"}, ValueError, "timeline has no style or direction"),
        ("a.svg", {"fold": 3}, ValueError, "fold is"),
        ("a.svg", {"plan": "data"}, TypeError, "`plan` is"),
        ("a.svg", {"depth": -1}, ValueError, "depth is"),
    ],
)
def test_bad_options_are_refused_and_write_nothing(tmp_path, path, options, error, words):
    with pytest.raises(error, match=words):
        draw(nn.ReLU(), tmp_path / path, **options)
    assert not list(tmp_path.iterdir())


def test_a_node_is_no_subject():
    with pytest.raises(TypeError, match="Make a graph of it first"):
        draw(gm.Input(2))


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "a.svg").write_text("old")
    monkeypatch.setattr(os, "replace", full)
    with pytest.raises(OSError, match=r"No space.*a\.svg"):
        draw(nn.ReLU(), path)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


AWKWARD = [
    "<b>bold</b>", "<b>", "a & b", "&amp; &#60; &alpha;", 'say "hi"', "it's", "{x|y}", r"\N \G \l \n", "ends in \\",
    r"\\ \"", "</script>", "a:b", "-->", "]]>", "node", "%1", "隐藏层", "слой", "طبقة", "🙂",
]  # fmt: skip


def annotated(text):
    x = gm.Input(2)
    node = (x >> nn.Linear(2, 2)).annotate(text, text)
    inner = gm.Graph(x, {text: node})
    y = gm.Input(2)
    return gm.Graph(y, (y >> inner).annotate(text, text), name=text)


@pytest.mark.parametrize("text", AWKWARD)
def test_names_and_descriptions_stay_text(text, capfd):
    scene = Scene(annotated(text))
    (box,), node = scene.boxes, scene.nodes[1]
    assert node.lines == [text, "Linear 2 → 2", "6 parameters", text]
    assert (box.lines[0], box.lines[-1], scene.footer) == (text, text, [text])
    assert node.tooltip.startswith(f"{text}.{text} (test_drawing.py:")
    assert scene.nodes[2].lines == [f"output {text}"]
    assert box.tooltip.startswith(f"{text} (") and scene.edges[0].tooltip == f"input → {text}"
    assert not [line for line in capfd.readouterr().err.splitlines() if line.startswith(("Error", "Warning"))]


@pytest.mark.parametrize("suffix", ["svg", "png", "pdf", "dot", "html"])
def test_every_format_takes_any_text(tmp_path, suffix):
    for text in [" ".join(AWKWARD) + "\0\ud800\uffff\n\n", " ", "\n", "w" * 20_000]:
        draw(annotated(text), tmp_path / f"a.{suffix}", view="both")
        if suffix == "svg":
            ElementTree.parse(tmp_path / "a.svg")


def test_line_breaks_are_kept_and_control_characters_spelled_out():
    assert Scene(annotated("one\ntwo\x00\x1b")).nodes[1].lines[:2] == ["one", r"two\x00\x1b"]


def test_spaces_and_direction_marks_of_any_script_are_kept():
    name = "隐藏\u3000层\xa0a\u202fb\u200fc"
    assert Scene(graph := annotated(name)).nodes[1].lines[0] == name and f"{name}.{name}" in gm.summary(graph)
    assert r"a\u202eb" in gm.summary(annotated("a\u202eb"))  # An override would turn the rest of the row around.


def test_attributes_stay_text_and_read_no_file(tmp_path):
    draw(nn.ReLU(), picture := tmp_path / "private.png")
    x = gm.Input(2)
    node = x.relu().annotate("n", label="<<i>x</i>>", xlabel='<b>"\\N', image=picture, URL='a"b&c')
    scene = Scene(gm.Graph(x, node))
    assert scene.node("n").lines == ["<<i>x</i>>", "relu", '<b>"\\N']
    assert "private" not in scene.drawing.source


def test_attributes_cannot_put_code_in_an_svg():
    x, escape = gm.Input(2), 'a" onload="alert(1)'
    attributes = dict.fromkeys(["fontname", "id", "class", "target", "color"], escape)
    scene = Scene(gm.Graph(x, x.relu().annotate(URL=" JavaScript:alert(1)", **attributes)))
    assert not any("onload" in each.attrib for each in scene.root.iter()) and "Script" not in scene.drawing.source


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.total += random.random()
        return x + torch.randn_like(x)


def test_drawing_changes_nothing():
    x = gm.Input(3)
    graph = gm.Graph(
        x, x >> nn.Linear(3, 3) >> nn.BatchNorm1d(3) >> nn.Dropout() >> nn.Sequential(Restless(), nn.Tanh())
    )
    run = graph.run(torch.randn(4, 3))
    run.backward(torch.ones(4, 3), retain_graph=True)

    def state():
        grads = [weight.grad for weight in graph.parameters()]
        tensors = [*graph.state_dict().values(), *grads, run.grad("linear"), torch.get_rng_state()]
        return copy.deepcopy(tensors), (random.getstate(), graph.sequential[0].calls, graph.training)

    before = state()
    for subject in (graph, run):
        draw(subject, view="both")
        summary(subject)
    after = state()
    assert all(map(torch.equal, before[0], after[0])) and before[1] == after[1]
    run.backward(torch.ones(4, 3))


def test_a_lazy_module_stays_lazy():
    x = gm.Input(3)
    graph = gm.Graph(x, (x >> nn.Linear(3, 2)).annotate("dense"))
    graph.dense = nn.LazyLinear(2)
    assert "parameters not yet initialised" in Scene(graph).node("dense").lines
    draw(graph, view="backward")
    assert graph.dense.has_uninitialized_params()


def test_a_graph_deeper_than_the_recursion_limit(tmp_path):
    x = node = gm.Input()
    for _ in range(length := sys.getrecursionlimit() + 200):
        node = node.tanh()
    graph = gm.Graph(x, node)
    draw(graph, tmp_path / "a.svg", view="backward", fold=False)
    assert (tmp_path / "a.svg").read_text().count('class="node"') == length + 2
    assert f"tanh_{length - 1}" in summary(graph)


def test_graphs_models_plans_and_runs_show_inline():
    graph = gallery.three_inputs()
    model = gm.parallelize(graph, devices=["cpu", "cpu"])
    run = graph.run(torch.randn(4, 20), torch.randn(4, 10), torch.randn(4, 10))
    for subject in (graph, model, model.plan, run):
        assert subject._repr_svg_() == draw(subject)._repr_svg_()
    run.backward(torch.ones(4, 10))
    assert run._repr_svg_() == draw(run, view="both")._repr_svg_()


def test_a_drawing_keeps_what_it_saw():
    graph = gallery.lstm_cell()
    drawing, expected = draw(graph), draw(graph).source
    graph.requires_grad_(False)
    assert drawing.source == expected != draw(graph).source


def test_the_dot_is_whole_and_graphviz_can_lay_it_out_alone():
    import pygraphviz

    graph = pygraphviz.AGraph(string=draw(gallery.three_inputs(), view="both").source)
    assert b"gradInput a" in graph.draw(format="svg", prog="dot")


@pytest.mark.parametrize("view", ["forward", "backward", "both"])
@pytest.mark.parametrize("make", [gallery.three_inputs, gallery.lstm_cell, gallery.nan_hunt, gallery.u_net])
def test_nothing_overlaps(make, view):
    assert Scene(make(), view=view).overlaps() == []


def test_the_gallery_shows_what_its_script_draws(tmp_path):
    def words(path):  # Positions depend on the machine's fonts.
        if path.stem in ("u_net_plan", "pipeline_timeline"):  # These follow the planner's estimates.
            return "cuda:3" in path.read_text(encoding="utf-8")
        return sorted(each.text for each in ElementTree.parse(path).iter() if each.tag.endswith("}text"))

    gallery.render(tmp_path)
    drawn = {path.name: words(path) for path in tmp_path.iterdir()}
    assert drawn == {path.name: words(path) for path in (ROOT / "viz").glob("*.svg")}

import re

import torch
from torch import nn

import graphmod as gm
from graphmod.diagrams import summary
from tests.diagrams.scene import names
from viz.gallery import three_inputs


def rows(text):
    """The table's cells, by node and heading."""
    lines = text.splitlines()
    rule = next(place for place, line in enumerate(lines) if line.startswith("--"))
    spans = [match.span() for match in re.finditer("-+", lines[rule])]
    heading, _, *body = [[line[a:b].strip() for a, b in spans] for line in lines[rule - 1 : lines.index("", rule)]]
    return {row[0]: dict(zip(heading, row, strict=True)) for row in body}


def test_it_lists_layers_shapes_parameters_and_devices():
    text = summary(three_inputs())
    table = rows(text)
    assert list(table["left"].values()) == ["left", "Linear 20 -> 5", "float32[batch, 5]", "105", "cpu"]
    assert (table["trunk"]["output"], table["trunk"]["devices"]) == ("3 x float32[batch, 10]", "cpu, cpu")
    assert table["trunk.module.0.0"]["parameters"] == "210"
    assert text.endswith("Parameters: 530 (2.1 KiB), 530 trainable, 0 frozen")


def test_depth_closes_containers():
    table = rows(summary(three_inputs(), depth=0))
    assert table["trunk"]["parameters"] == "320"
    assert not any("." in name for name in table)


def test_shared_parameters_count_once_and_frozen_ones_show():
    x, shared, last = gm.Input(40), nn.Linear(40, 40), nn.Linear(40, 2)
    last.bias.requires_grad_(False)
    text = summary(gm.Graph(x, x >> shared >> shared >> last))
    cells = [(row["parameters"], row["notes"]) for row in rows(text).values()]
    assert cells == [("", ""), ("1,640", ""), ("0", "shares 1,640 with linear"), ("82", "2 frozen")]
    assert "Parameters: 1,722 (6.7 KiB), 1,720 trainable, 2 frozen" in text


def test_models_plans_and_runs_say_where_nodes_run(workers):
    first, second = workers(2)
    x, value = gm.Input(3), torch.randn(5, 3)
    model = gm.parallelize(
        gm.Graph(x, x >> nn.Linear(3, 3) >> nn.Softmax(0)), (value,), devices=[first, second], strategy="data"
    )
    first, second = names([first, second])
    for subject in (model, model.plan, model.run(value)):
        table = rows(summary(subject))
        assert table["linear"]["devices"] == f"{first}, {second} (3+2 rows)"
        assert (table["softmax"]["devices"], table["softmax"]["notes"]) == (first, model.plan.nodes[1].reason)
    assert table["linear"]["output"] == "float32[5, 3]"
    assert "optimizer state" in summary(model.plan)


def test_it_is_a_string_that_reads_well_bare_and_prints_nothing(capsys):
    text = summary(nn.Sequential(nn.Linear(2, 3), nn.LazyLinear(2)))
    assert isinstance(text, str) and repr(text) == text
    assert [row["parameters"] for row in rows(text).values()] == ["", "9", "?"]
    assert capsys.readouterr().out == ""


def test_a_name_cannot_break_the_table():
    x = gm.Input(2, name="a\nb\x1b")
    assert list(rows(summary(gm.Graph(x, x.relu())))) == [r"a\nb\x1b", "relu"]

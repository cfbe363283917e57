"""Bad arguments and operands get an error that says what was expected, and what came."""

import pytest
from torch import nn, ones

import graphmod as gm
from tests.layers.samples import SAMPLES

X = ones(4, 3)
BAD_OPERANDS = [
    (gm.NarrowTable(1, 2), [X, X], IndexError, "offset 1 with length 2 is out of range for a table of length 2"),
    (gm.NarrowTable(-3), [X, X], IndexError, "offset -3"),
    (gm.NarrowTable(1, -3), [X, X], IndexError, "length -3"),
    (gm.SelectTable(2), [X, X], IndexError, "index 2 is out of range for a table of length 2"),
    (gm.SelectTable(-3), [X, X], IndexError, "index -3"),
    (gm.SelectTable("b"), {"a": X}, IndexError, r"no entry 'b' in a table with keys \['a'\]"),
    (gm.SelectTable("b"), [X], TypeError, "expected a dict"),
    (gm.JoinTable(1), [], ValueError, "empty"),
    (gm.JoinTable(1), [X, [X]], TypeError, "element 1"),
    (gm.SplitTable(2), X, IndexError, "out of range"),
    (gm.SplitTable(1), [X], TypeError, "expected a tensor, received list"),
    (gm.Narrow(1, 2, 2), X, IndexError, "out of range for a dimension of length 3"),
    (gm.Narrow(1, 0), [X], TypeError, "expected a tensor"),
    (gm.Select(1, 3), X, IndexError, "out of range"),
    (gm.CAddTable(), [], ValueError, "empty"),
    (gm.CAddTable(), [[X], [X]], TypeError, "entry 0 is list"),
    (gm.CAddTable(), [ones(4), ones(4, 1)], ValueError, r"shapes \[4\], \[4, 1\]"),
    (gm.CMulTable(), [X, ones(4, 2)], ValueError, "broadcast"),
    (gm.CSubTable(), [X, X, X], ValueError, "table of 2 entries, received one of 3"),
    (gm.CDivTable(), [X], ValueError, "table of 2 entries"),
    (gm.DotProduct(), [X, ones(4, 1)], ValueError, "vectors of one length"),
    (gm.CosineDistance(), [ones(()), ones(())], ValueError, "vectors"),
    (gm.MM(), [X, ones(3)], ValueError, "two matrices"),
    (gm.MV(), [X, ones(3, 3)], ValueError, "a matrix and a vector"),
    (gm.MixtureTable(), [ones(4, 1), [X, X]], ValueError, "expected 1 experts"),
    (gm.MixtureTable(), [ones(4, 2), [X, ones(4, 1)]], ValueError, "experts of one shape"),
    (gm.MixtureTable(), [ones(4, 1), ones(4, 2, 3)], ValueError, "one weight for each expert"),
    (gm.MixtureTable(0), [ones(2, 2), ones(2, 2, 3)], ValueError, "after the batch"),
    (gm.MixtureTable(), [ones(1, 2), ones(4, 2, 3)], ValueError, "one batch"),
    (gm.MixtureTable(), [ones(()), [X]], ValueError, "scalar"),
    (gm.ParallelTable(nn.Tanh(), nn.Tanh()), [X], ValueError, "table of 2 entries, received one of 1"),
    (gm.Parallel(1, 0, nn.Tanh(), nn.Tanh()), X, ValueError, "expected 2 slices along dimension 1"),
    (gm.DepthConcat(1, nn.Tanh(), nn.Flatten(0)), X, ValueError, "same number of dimensions"),
    (gm.DepthConcat(2, nn.Tanh()), X, IndexError, "dimension 2 is out of range"),
]


@pytest.mark.parametrize(("layer", "operand", "kind", "message"), BAD_OPERANDS)
def test_bad_operand_is_refused_alone_and_in_a_graph(layer, operand, kind, message):
    with pytest.raises(kind, match=message):
        layer(operand)
    node = gm.Input()
    graph = gm.Graph(node, layer(node).annotate("culprit"))
    with pytest.raises(kind, match=message) as caught:
        graph(operand)
    assert "culprit" in caught.value.__notes__[0]


@pytest.mark.parametrize("name", [name for name, sample in SAMPLES.items() if isinstance(sample.shapes, list)])
def test_a_tensor_is_not_taken_for_a_table(name):
    with pytest.raises(TypeError, match=r"expected a table .* received Tensor"):
        SAMPLES[name].make()(ones(2, 3))


@pytest.mark.parametrize("name", SAMPLES)
def test_operands_outside_a_table_are_refused(name):
    layer, inputs = SAMPLES[name].make(), [gm.Input(), gm.Input()]
    with pytest.raises(TypeError, match="takes 2 positional arguments but 3 were given"):
        gm.Graph(inputs, layer(*inputs))(X, X)
    with pytest.raises(gm.GraphError, match="takes 2 positional arguments but 3 were given"):
        layer(gm.Input(3), gm.Input(3))


@pytest.mark.parametrize("layer", [gm.SelectTable(2), gm.NarrowTable(1, 2), gm.ParallelTable(nn.Tanh())])
def test_a_table_of_the_wrong_length_fails_where_it_is_declared(layer):
    with pytest.raises(gm.GraphError, match=r"test_errors\.py"):
        layer([gm.Input(), gm.Input()])


@pytest.mark.parametrize(
    ("kind", "args", "error", "message"),
    [
        (gm.NarrowTable, (0.5,), TypeError, "NarrowTable's offset is an integer, not 0.5"),
        (gm.SelectTable, (None,), TypeError, "index"),
        (gm.JoinTable, (True,), TypeError, "dim is an integer"),
        (gm.Narrow, (1, 0, "2"), TypeError, "length"),
        (gm.MM, ("yes",), TypeError, "True or False"),
        (gm.PairwiseDistance, ("2",), TypeError, "a number"),
        (gm.PairwiseDistance, (0,), ValueError, "above 0"),
        (gm.Concat, (nn.Tanh(),), TypeError, "Concat's dim is an integer"),
        (gm.ConcatTable, (), ValueError, "at least one module"),
        (gm.ParallelTable, ([nn.Tanh()],), TypeError, "Unpack it"),
        (gm.MapTable, (nn.Tanh,), TypeError, "holds modules"),
    ],
)
def test_bad_constructor_argument_is_refused(kind, args, error, message):
    with pytest.raises(error, match=message):
        kind(*args)

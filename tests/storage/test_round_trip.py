"""What a file keeps."""

import collections
import copy
import dataclasses
import enum
import functools
import operator
import pickle
import random

import numpy
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize, rnn

import graphmod as gm
from graphmod.ir.structure import Declared, Entry, Marks, Structure
from graphmod.storage import load, save
from graphmod.tracing.declarations import PER_SHARD, ROWWISE, call_declared
from tests.lua import loader
from tests.storage.support import assert_same, graph_of, round_trip


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass(frozen=True)
class Config:
    scale: float
    mode: Mode = Mode.FAST


Pair = collections.namedtuple("Pair", "logits rest")


class Block(nn.Module):
    gain = 1.0

    def __init__(self, width, config):
        super().__init__()
        self.inner, self.config, self.gain = nn.Linear(width, width), config, 3.0
        self.order, self.offset, self.norm_class = [self.inner], torch.randn(width), nn.LayerNorm
        self.activation = functools.partial(functional.leaky_relu, negative_slope=0.3)

    def forward(self, x):
        return Pair(self.encode(x) * self.config.scale * self.gain, x + self.offset)

    def encode(self, x):
        return self.activation(self.order[0](x))


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 5


def squash(x, module=None):
    return (x if module is None else module(x)).tanh()


@pytest.mark.parametrize("name", loader.CASES)
def test_lua_cases_match_lua_after_loading(name, path):
    case = loader.build(name)
    loader.assert_matches(round_trip(case.graph, path), case)


def test_a_module_in_many_nodes_keeps_its_edges_and_ties(path):
    a, b, x = nn.Linear(4, 4), nn.Linear(4, 4), gm.Input(4)
    graph = gm.Graph(x, [x >> b >> a >> b >> a, x >> a])
    loaded = round_trip(graph, path)
    assert_same(loaded, graph, torch.randn(3, 4))
    assert len(list(loaded.parameters())) == 4
    assert len({id(loaded.find_module(name)) for name in loaded.find_nodes(nn.Linear)}) == 2


def test_ties_hold_across_containers_and_nested_graphs(path):
    shared, twin, norms = nn.Linear(4, 4), nn.Linear(4, 4), [nn.BatchNorm1d(4), nn.BatchNorm1d(4)]
    twin.weight, norms[1].running_mean = shared.weight, norms[0].running_mean
    inner, x = graph_of(nn.Sequential(shared, norms[0].eval(), shared)), gm.Input(4)
    graph = gm.Graph(x, inner(inner(x).annotate("a") >> twin >> norms[1].eval()) @ shared.weight)
    loaded = round_trip(graph, path)
    assert_same(loaded, graph, torch.randn(3, 4))
    assert loaded.a.it[0] is loaded.a.it[2]
    assert loaded.a.it[0].weight is loaded.linear.weight is loaded.matmul_weight
    assert loaded.a.it[1].running_mean is loaded.batch_norm1d.running_mean


class Stacked(nn.Module):
    def __init__(self, stack, pushes):
        super().__init__()
        self.pushes, self.state = pushes, {"stack": stack}

    def forward(self, x):
        return self.state["stack"].append(x) or x.tanh() if self.pushes else x + sum(self.state["stack"])


def test_a_list_that_modules_share_is_shared_again(path):
    x, stack = gm.Input(), []
    gm.save(gm.Graph(x, x >> Stacked(stack, True) >> Stacked(stack, False)), path)
    rows = torch.randn(2, 3)
    assert torch.equal(gm.load(path, custom=[Stacked])(rows), rows.tanh() + rows)


def test_parameters_over_the_same_memory_still_share_it(path):
    first, second = nn.Linear(4, 3), nn.Linear(3, 4)
    second.weight, second.bias = nn.Parameter(first.weight.t()), nn.Parameter(first.weight[1])
    graph = graph_of(nn.Sequential(first, second))
    loaded = round_trip(graph, path)
    assert_same(loaded, graph, torch.randn(2, 4))
    loaded.it[0].weight.data.fill_(7)
    assert (loaded.it[1].weight == 7).all() and (loaded.it[1].bias == 7).all()


TEXTS = ['{"node": 0}', "__metadata__", "a.b", 'q"\\\n\x00', "[" * 500, "名前\udc80", "forward", "__class__", "cuda:9"]


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_text_stays_text(text, path):
    x = gm.Input(4)
    y = (x >> nn.Linear(4, 2)).annotate(text, text, label=text)
    loaded = round_trip(gm.Graph(x, {text: y, "node": y}, name=text), path)
    entry = loaded._structure.entries[1]
    assert (loaded.name, entry.name, entry.marks) == (text, text, Marks(text, (("label", text),)))
    assert list(loaded(torch.ones(1, 4))) == [text, "node"]


def test_declarations_marks_and_sites_are_kept(path):
    a = gm.Input((None, 4), dtype=torch.float32, name="a", batch_dim=1)
    b = gm.Input(batch_dim=None)
    norm = gm.per_shard_statistics(nn.BatchNorm1d(2))
    y = (a >> gm.rowwise(nn.Linear(4, 4)) >> norm).annotate(description="", color="red").on("cpu").recompute()
    graph = gm.Graph([b, a], {"x": (y, [gm.apply(gm.rowwise(squash), b)]), 3: y})
    loaded = round_trip(graph, path, [squash])
    assert_same(loaded, graph, torch.randn(2), torch.randn(3, 2, 4))
    for new, old in zip(loaded._structure.entries, graph._structure.entries, strict=True):
        assert (new.name, new.named, new.marks, new.args) == (old.name, old.named, old.marks, old.args)
        assert (new.site.file, new.site.line) == ("test_round_trip.py", old.site.line)
        assert new.target == old.target or (new.target.func, new.target.args) == (call_declared, (squash, False))
    assert vars(loaded.linear)[ROWWISE] and vars(loaded.batch_norm1d)[PER_SHARD]
    assert b"tests/storage" not in path.read_bytes()


def test_the_format_covers_every_field_of_a_structure():
    """A new field needs a place in the format."""
    fields = [field.name for kind in (Structure, Entry, Marks, Declared) for field in dataclasses.fields(kind)]
    assert " ".join(fields) == (
        "entries inputs outputs assumptions digest name target args kwargs site marks named token"
        " description attributes device recompute shape dtype batch_dim"
    )


def test_modes_flags_and_non_persistent_buffers_are_kept(path):
    module = nn.Sequential(nn.Linear(4, 4, bias=False).requires_grad_(False), nn.Dropout().eval(), nn.Dropout())
    module.register_buffer("scratch", torch.arange(3.0, requires_grad=True), persistent=False)
    module.register_buffer("absent", None)
    module[0].weight.no_decay = True
    loaded = round_trip(graph := graph_of(module), path)
    assert_same(loaded, graph, torch.randn(5, 4))
    assert not loaded.it[0].weight.requires_grad and loaded.it[0].weight.no_decay and loaded.it[0].bias is None
    assert loaded.it.scratch.tolist() == [0, 1, 2] and loaded.it.scratch.requires_grad and loaded.it.absent is None


DTYPES = sorted({each for each in vars(torch).values() if type(each) is torch.dtype and ".q" not in str(each)}, key=str)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_keeps_its_bits(dtype, path):
    bits = torch.randint(2 if dtype is torch.bool else 256, (3, 4 * dtype.itemsize), dtype=torch.uint8)
    module = nn.Identity()
    module.register_buffer("whole", bits.view(dtype))
    module.register_buffer("turned", bits.clone().view(dtype).t())
    module.register_buffer("scalar", bits.clone().view(dtype)[1, 1])
    module.register_buffer("empty", bits.clone().view(dtype)[:0])
    loaded = round_trip(graph_of(module), path).it
    assert {each.dtype for each in loaded.buffers()} == {dtype}
    assert torch.equal(loaded.whole.view(torch.uint8), bits) and torch.equal(loaded.turned.t().view(torch.uint8), bits)
    assert (loaded.scalar.shape, loaded.empty.shape) == ((), (0, 4))


def test_tensors_that_are_not_contiguous(path):
    module = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    z = torch.randn(3, 4, dtype=torch.complex128)
    odd = [
        torch.randn(6, 6)[::2, 1::3],
        torch.randn(3).expand(2, 3),
        z.conj(),
        z.clone().conj().imag,
        torch.ones(4)[::4],
    ]
    for index, tensor in enumerate(odd):
        module.register_buffer(f"odd{index}", tensor)
    loaded = round_trip(graph := graph_of(module), path)
    assert_same(loaded, graph, torch.randn(2, 3, 4, 4))
    assert loaded.it.weight.stride() == module.weight.stride()


LITERALS = [
    *[None, True, -(2**63), 0.1, -0.0, 1e308, float("nan"), float("-inf"), complex(1, float("inf")), "", b"\xff", ...],
    *[slice(1, None, -2), range(3), torch.bfloat16, torch.Size([2, 3]), torch.channels_last, torch.strided, ()],
    *[torch.device("cpu"), torch.device("meta"), {1: 2, (3, None): [4], 0.5: {}, "tuple": [1]}, {"float": "nan"}],
    *[collections.OrderedDict(b=1, a=2), {1, 2}, frozenset("a"), numpy.float32(0.1), numpy.int64(3), torch.relu],
]


@pytest.mark.parametrize("value", LITERALS, ids=lambda value: type(value).__name__)
def test_literals_come_back_as_arguments_and_attributes(value, path):
    module, x = nn.Identity(), gm.Input()
    module.setting = value
    loaded = round_trip(gm.Graph(x, gm.apply(module, {"x": x, "value": value})), path)
    for found in (loaded.identity.setting, loaded(torch.ones(1))["value"]):
        assert (type(found), repr(found)) == (type(value), repr(value))


WEIGHT, CONSTANT = nn.Parameter(torch.linspace(1, 2, 16).view(4, 4)), torch.linspace(1, 2, 4)
EXPRESSIONS = [
    lambda x: (-x + 1) * 2 / 3 - abs(x) ** 2 + 2**x + x % 2 + x.detach() // 1 + (~(x > 0) | (x == 1)),
    lambda x: [WEIGHT @ x, x @ WEIGHT, CONSTANT - x, CONSTANT / x, CONSTANT**x, CONSTANT // x.detach(), x > CONSTANT],
    lambda x: [WEIGHT[x.argmax(1)], CONSTANT.add(x), CONSTANT % x, CONSTANT.expand_as(x), CONSTANT.type_as(x)],
    lambda x: x[..., 1:3, None][torch.tensor([0, 2])].permute(2, 0, 1).contiguous().double().to(torch.float32),
    lambda x: x.view(x.shape[0], -1).T.mT.reshape(x.size(0) * 2, -1).to(x.device, x.dtype).clone().relu_(),
    lambda x: [x.max(1).values, torch.sort(x).indices, torch.linalg.qr(x).R, *x.chunk(2).unpack(2)],
    lambda x: torch.cat([x, torch.einsum("ab,bc->ac", x, x), torch.randn_like(x), torch.where(x > 0, x, 0)], dim=1),
    lambda x: [torch.fft.rfft(x).real, torch.special.erf(x), torch.norm(x), x.norm(), torch.cdist(x, x + 1)],
    lambda x: [functional.gelu(x), functional.dropout(x), functional.pad(x, (1, 1)), functional.hardswish(x)],
    lambda x: [functional.max_pool1d(x, 2), functional.logsigmoid(x), functional.interpolate(x[None], 6)],
    lambda x: functional.max_pool1d(x, 2, return_indices=True)[0] + functional.one_hot(x.argmax(1), 4)[:, :2],
    lambda x: functional.triplet_margin_with_distance_loss(x, -x, x * 2, distance_function=torch.cosine_similarity),
    lambda x: x.masked_fill(x < 0, float("-inf")).softmax(-1) + gm.apply(torch.arange, x.shape[0]),
    lambda x: x >> torch.Tensor.tanh >> functools.partial(torch.clamp, min=0.1) >> operator.neg,
    lambda x: gm.apply(rnn.pad_packed_sequence, gm.apply(rnn.pack_padded_sequence, x, [4, 3, 2, 1]))[0],
]


@pytest.mark.parametrize("shape", [None, 4])
@pytest.mark.parametrize("expression", EXPRESSIONS, ids=range(len(EXPRESSIONS)))
def test_operators_methods_and_functions_need_no_custom(expression, shape, path):
    x = gm.Input(shape)
    graph = gm.Graph(x, expression(x))
    assert_same(round_trip(graph, path), graph, torch.randn(4, 4) + torch.eye(4) * 9)


def test_a_class_of_the_users_is_rebuilt_without_its_constructor(path, monkeypatch):
    block, x = Block(4, Config(0.5)), gm.Input(4)
    y = gm.apply(squash, (x >> block).logits, module=nn.Linear(4, 4))
    graph = gm.Graph(x, Pair(gm.apply(block.encode, y), y >> Double.apply))
    monkeypatch.setattr(Block, "__init__", None)
    loaded = round_trip(graph, path, [Block, Block.encode, Config, Mode, Pair, squash, Double])
    assert_same(loaded, graph, torch.randn(3, 4))
    assert loaded.block.order[0] is loaded.block.inner and loaded.block.norm_class is nn.LayerNorm
    assert loaded.block.config == Config(0.5) and type(loaded(torch.randn(1, 4))) is Pair


def test_lambdas_and_other_objects_go_by_the_names_given(path):
    module, x = nn.Identity(), gm.Input()
    custom = {"my cube": lambda x: x**3, "thing": object(), "marked": gm.rowwise(lambda x: x + 1)}
    module.thing = custom["thing"]
    graph = gm.Graph(x, x >> custom["my cube"] >> module >> custom["marked"])
    loaded = round_trip(graph, path, custom)
    assert_same(loaded, graph, torch.randn(3))
    assert loaded.identity.thing is custom["thing"]
    with pytest.raises(gm.GraphError, match=r"custom=\{'marked': \.\.\., 'my cube': \.\.\."):
        load(path)


def test_a_missing_class_is_named_with_how_to_pass_it(path):
    save(graph_of(Block(2, Config(1.0))), path)
    with pytest.raises(gm.GraphError, match=r"needs 'Block', 'Mode'(.|\n)*load\(path, custom=\[Block, Mode\]\)"):
        load(path, custom=[Config])
    with pytest.raises(gm.GraphError, match=r"'Block' to be a subclass of nn\.Module"):
        load(path, custom={"Block": squash, "Config": Config, "Mode": Mode})


@pytest.mark.parametrize(
    "custom", [Block, "Block", [lambda x: x], [nn.ReLU()], {1: Block}, [nn.Linear, type("Linear", (), {})]]
)
def test_a_wrong_custom_is_explained(custom, path):
    with pytest.raises(gm.GraphError, match="custom"):
        load(path, custom=custom)


def test_a_method_of_a_computed_object_must_be_passed(path):
    x, normal = gm.Input(), torch.distributions.Normal
    graph = gm.Graph(x, gm.apply(normal, x, 2.0).log_prob(x * 3))
    assert_same(round_trip(graph, path, [normal, normal.log_prob]), graph, torch.randn(3))
    with pytest.raises(gm.GraphError, match=r"TheClass\.log_prob"):
        load(path, custom=[normal])


def test_a_subclass_of_graph(path):
    class Net(gm.Graph):
        def __init__(self, width):
            super().__init__(x := gm.Input(width), x >> nn.LazyLinear(2))
            self.width, self.spare = width, nn.Linear(1, 1)

    loaded = round_trip(graph := Net(3), path, [Net])
    assert_same(loaded, graph, torch.randn(2, 3))
    assert type(loaded) is Net and loaded.width == 3


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight + weight.T


@pytest.mark.parametrize(
    "make",
    [
        lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
        lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
        lambda: parametrizations.orthogonal(nn.Linear(4, 3)),
        lambda: parametrizations.weight_norm(nn.GRU(4, 3), "weight_hh_l0"),
        lambda: parametrize.register_parametrization(nn.Linear(4, 4), "weight", Symmetric()),
    ],
)
def test_parametrizations(make, path):
    loaded = round_trip(graph := graph_of(make()), path, [Symmetric])
    assert_same(loaded, graph, torch.randn(2, 4))
    assert len(loaded.it._load_state_dict_pre_hooks) == len(graph.it._load_state_dict_pre_hooks)
    parametrize.remove_parametrizations(loaded.it, next(iter(loaded.it.parametrizations)))


def test_loading_draws_no_random_number(path):
    save(graph_of(nn.Sequential(parametrizations.spectral_norm(nn.Linear(4, 4)), nn.LSTM(4, 4))), path)
    before = torch.get_rng_state(), random.getstate()
    load(path)
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


def test_a_loaded_graph_is_an_ordinary_one(path):
    x, data = gm.Input(4), torch.randn(3, 4)
    save(graph := gm.Graph(x, (x >> nn.LSTM(4, 2))[0].annotate("out") * 2), path)
    with torch.inference_mode():
        loaded = load(path)
    for each in (pickle.loads(pickle.dumps(loaded)), copy.deepcopy(loaded), loaded.subgraph(), loaded):
        assert_same(each, graph, data)
    assert torch.equal(loaded.run(data).value(loaded.find_node("out")) * 2, graph(data))


def test_safetensors_reads_the_weights_under_their_state_dict_keys(path):
    save(graph := graph_of(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))), path)
    graph.load_state_dict(safetensors.torch.load_file(path))


@pytest.mark.long
def test_ten_thousand_nodes(path):
    y = x = gm.Input()
    for _ in range(5000):
        y = (y >> nn.Linear(2, 2)) + x
    save(graph := gm.Graph(x, y), path)
    loaded = load(path)
    assert [entry.args for entry in loaded._structure.entries] == [entry.args for entry in graph._structure.entries]
    assert torch.equal(*[nn.utils.parameters_to_vector(each.parameters()) for each in (loaded, graph)])

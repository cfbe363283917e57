"""The one short label that a part has in a compact picture, and the family of layers that it belongs to."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from graphmod.diagrams.captions import REARRANGING
from graphmod.diagrams.model import Block, Part, Port

TIMES, MINUS = "\N{MULTIPLICATION SIGN}", "\N{MINUS SIGN}"
_SIGNS = {
    "+": "add CAddTable",
    MINUS: "sub subtract neg negative CSubTable",
    TIMES: "mul multiply CMulTable",
    "÷": "div divide truediv true_divide CDivTable",
    "@": "matmul mm bmm MM",
    "^": "pow",
    "√": "sqrt",
}
_SIGN_OF = {name: sign for sign, names in _SIGNS.items() for name in names.split()}
_SYMMETRIC = ("+", TIMES)
_WORDS = {
    "\N{GREEK SMALL LETTER SIGMA}": "sigmoid Sigmoid",
    "tanh": "Tanh",
    "Add": "add",
    "Sub": "sub",
    "Mul": "mul",
    "Div": "div truediv",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
    "Softmax": "softmax",
    "Dropout": "dropout",
    "LayerNorm": "layer_norm",
    "Linear": "linear",
    "Attention": "scaled_dot_product_attention",
    "Multi-head attention": "MultiheadAttention",
    "Concat": "cat concat concatenate JoinTable",
    "Split": "chunk split unbind SplitTable",
    "Slice": "getitem narrow select",
    "Max pool": "max_pool MaxPool AdaptiveMaxPool",
    "Avg pool": "avg_pool adaptive_avg_pool AvgPool AdaptiveAvgPool",
    "Up-conv": "ConvTranspose",
    "Encoder layer": "TransformerEncoderLayer",
    "Decoder layer": "TransformerDecoderLayer",
}
_WORD_OF = {name: word for word, names in _WORDS.items() for name in names.split()}
_FAMILIES = {
    "norm": r"norm",
    "attention": r"attention|attn",
    "embedding": r"embed",
    "activation": r"elu|silu|sigmoid|tanh|softmax|softplus|mish|swish|activation",
    "pooling": r"pool|upsample|interpolate",
    "convolution": r"conv",
    "linear": r"linear|mlp|feed.?forward",
    "dropout": r"dropout",
}
_ALIKE = ("norm", "activation", "pooling", "dropout")  # What such a layer is says more than what a model calls it.
_COUNTER = re.compile(r"[_.]?\d+(?:…\d+)?$")
_CONSTANT = re.compile(r"\w+\((-?[\d.e+-]+|constant|weight)(, _)?\)")
_ROTATION = {"mul", "neg", "cat", "add"}  # `x * cos + cat([-second_half, first_half]) * sin`
_LONGEST = 28


class Shorthand(NamedTuple):
    label: str
    family: str = ""
    aside: str = ""  # The user's name for the value of a sign or activation, which goes beside its edge.


def kind_of(part: Part) -> str:
    return re.split(r"[ (]", part.layer or part.module)[0]


def operations_of(block: Block) -> list[str]:
    return [name.strip("_") for name in block.operations or [kind_of(block)]]


def is_unit(parts: Sequence[Part]) -> bool:
    """Whether they are an imported convolution, and then in a row only a norm or an activation or both."""
    blocks = [part for part in parts if isinstance(part, Block) and part.imported and not part.alarms]
    if not 1 < len(blocks) == len(parts) <= 3 or any(each.description or each.attributes for each in blocks):
        return False
    chained = all(port.value in one.made for one, other in itertools.pairwise(blocks) for port in other.operands)
    first, *others = [_family(kind_of(each)) for each in blocks]
    return chained and first == "convolution" and set(others) <= {"norm", "activation"}


def shorthand(part: Part) -> Shorthand:
    name, kind = _own_name(part), kind_of(part)
    if (
        isinstance(part, Block)
        and part.hidden
        and is_unit(unit := part.hidden[: len(part.hidden) // len(part.originals)])
    ):
        return Shorthand(" + ".join(shorthand(each).label for each in unit).replace("BatchNorm", "BN"), "convolution")
    if not isinstance(part, Block) or part.contents:
        label = name or ("" if kind in ("Graph", "Sequential") else kind)
        if isinstance(part, Block):
            label = (part.repeat and part.module) or label or _listed(part)
        return Shorthand(_clipped(label), _family(f"{part.module} {name}") or "block")
    if part.operations:
        return _joined(part)
    if sign := _sign(part):
        return Shorthand(sign, "sign", name * (not part.imported))
    family, word = _family(kind) or "block" * bool(part.weights), _word(kind)
    if family == "activation" and not part.imported:
        return Shorthand(word, family, name)
    if family == "convolution" and (sizes := re.search(r"-> (\d+), ([\dx]+)(?:, stride (\d+))?", part.layer)):
        stride = f", /{sizes[3]}" if sizes[3] and word == "Conv" else ""
        word, name = f"{word} {sizes[2].replace('x', TIMES)}, {sizes[1]}{stride}", name * (not part.imported)
    by_kind = part.imported and (family in _ALIKE or not part.weights or part.repeat is not None)
    return Shorthand(_clipped(word if by_kind or not name else name), family)


def _own_name(part: Part) -> str:
    """Empty if it is a number, or only says the layer again. Copies share theirs without its number."""
    name = part.name if part.path and " … " not in part.name else part.originals[0].name if part.path else ""
    stem = _COUNTER.sub("", name)
    if part.repeat or len({each.name for each in part.originals}) > 1:
        name = stem
    plain = re.sub(r"[\W_]", "", stem).lower()
    repeats = plain in ("", "nested", re.sub(r"[\W_]", "", kind_of(part)).lower().removeprefix("lazy"))
    return "" if repeats else name


def _word(kind: str) -> str:
    bare = re.sub(r"_?[123]d$", "", kind.rstrip("_")).removesuffix("Activation") or kind
    # A library's own norms and activations begin with the name of its model.
    if found := re.search(r"(RMSNorm|LayerNorm|GELU|RotaryEmbedding)$", bare):
        bare = found[1].replace("RotaryEmbedding", "Rotary embedding")
    return _WORD_OF.get(bare, bare)


def _family(words: str) -> str:
    return next((family for family, pattern in _FAMILIES.items() if re.search(pattern, words, re.IGNORECASE)), "")


def _sign(block: Block) -> str | None:
    """With its constant, on the side where that stands."""
    kind = kind_of(block).strip("_")
    sign = _SIGN_OF.get(kind) or (_SIGN_OF.get(kind[1:]) if kind[:1] in "ri" else None)
    if not sign or "(" not in block.layer:
        return sign
    if not (found := _CONSTANT.fullmatch(block.layer)):
        return None
    if found[1].isalpha() and sign in _SYMMETRIC:
        return sign
    return f"{found[1]} {sign}" if bool(found[2]) != _is_reflected(block) else f"{sign} {found[1]}"


def _is_reflected(block: Block) -> bool:
    """As `rsub` is, which subtracts its first argument."""
    return (kind := kind_of(block).strip("_")) not in _SIGN_OF and kind.startswith("r")


def right_operands(block: Block) -> list[Port]:
    """What stands to the right of a lone sign, if its side matters."""
    label, family, _ = shorthand(block)
    if family != "sign" or label not in _SIGNS or label in _SYMMETRIC:
        return []
    if block.operations:  # Its operands have no places, but come in the order of their first use.
        return [port for port in block.operands if not port.measured][1:]
    places = ("0", "input") if _is_reflected(block) else ("1", "other", "exponent", "mat2")
    return [port for port in block.operands if port.place in places]


def _joined(block: Block) -> Shorthand:
    """Of the operations that an imported node joins, those that compute."""
    names = [name for name in dict.fromkeys(operations_of(block)) if name not in REARRANGING] or [kind_of(block)]
    if attention := next((name for name in names if _family(name) == "attention"), None):
        return Shorthand("RoPE & " * (set(names) > _ROTATION) + _word(attention), "attention")
    sign, operands = _SIGN_OF.get(names[0]), sum(not port.measured for port in block.operands)
    if len(names) == 1 and sign and (sign in _SYMMETRIC or operands == 2):  # Otherwise it could not be read.
        return Shorthand(sign, "sign")
    if set(names) == _ROTATION:
        return Shorthand("RoPE", "embedding")
    if len(names) > 2:  # It ends with the one that it is named for, which may also have come earlier.
        names[1:] = sorted(names[1:], key=lambda name: name == kind_of(block))
    words = [_word(name) for name in names]
    label = " & ".join(words) if len(words) <= 2 else f"{words[0]} … {words[-1]}"
    return Shorthand(_clipped(label), _family(names[-1]) if len(names) <= 2 else "")


def _listed(block: Block) -> str:
    """Of a closed box that has no name: its layers if they are few, and otherwise their number."""
    kinds = block.contents.split(", ")
    return block.contents if block.contents[0].isdigit() else ", ".join(map(_word, kinds))


def _clipped(label: str) -> str:
    return label if len(label) <= _LONGEST else label[: _LONGEST - 1] + "…"

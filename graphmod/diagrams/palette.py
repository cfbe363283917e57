"""The colours and type that every format shares."""

from graphmod.diagrams.picture import Arrow, Card, Tone

# These two have nearly the same widths, so a file that is laid out with one still fits when shown with the other.
FONT = "DejaVu Sans,Verdana,sans-serif"
PAPER_FONT = "Helvetica,Arial,Liberation Sans,sans-serif"
INK, GREY, FAINT, RULE = "#1a1a1a", "#555555", "#8c8c8c", "#b3b3b3"
BLUE, RED, PINK = "#005a8f", "#c4001a", "#ffd9d9"
FLOW = {"forward": "#3d4754", "backward": "#8a4500"}
TERMINAL, WEIGHTED, BOXES = "#e9ecef", "#f2f6fb", ("#f7f7f5", "#ffffff")
# Tints of Okabe and Ito's palette for colour-blind readers. A worker's name is always spelled out too.
WORKERS = ("#a5d6f3", "#f5cd7a", "#8fd6bf", "#e6bcd6", "#f7f1a0", "#8fb4dc", "#f0b088", "#cfcfcf")

# In a compact picture without devices. The words in a node say the same.
FAMILIES = {
    "embedding": "#fbe0e0",
    "attention": "#ffe1b8",
    "norm": "#f4f4c3",
    "linear": "#d3e8f6",
    "convolution": "#d3e8f6",
    "activation": "#d6ecd4",
    "pooling": "#e6def2",
    "block": "#dfe2f2",
}

# The colour of the words and that behind them.
TONES: dict[Tone, tuple[str, str | None]] = {
    Tone.PLAIN: (INK, None),
    Tone.DETAIL: (GREY, None),
    Tone.REMARK: (GREY, None),
    Tone.MARK: (BLUE, None),
    Tone.GRADIENT: (FLOW["backward"], None),
    Tone.COUNT: (BLUE, None),
    Tone.FUSED: ("#00573f", "#d5f0e5"),
    Tone.MOVE: ("#ffffff", "#3d4754"),
    Tone.FLAW: (RED, None),
    Tone.ALARM: ("#ffffff", RED),
}


def worker_colour(worker: int | None) -> str:
    return TERMINAL if worker is None else WORKERS[worker % len(WORKERS)]


def lighter(colour: str, share: float = 0.5) -> str:
    """Mixed with white."""
    return "#" + "".join(f"{round(part + (255 - part) * share):02x}" for part in bytes.fromhex(colour[1:]))


def darker(colour: str) -> str:
    return "#" + "".join(f"{round(0.8 * part):02x}" for part in bytes.fromhex(colour[1:]))


def fill_of(card: Card) -> str:
    if len(card.workers) == 1:
        return lighter(worker_colour(card.workers[0]))
    return TERMINAL if card.role != "call" else WEIGHTED if card.weighted else "#ffffff"


def colour_of(arrow: Arrow, view: str) -> str:
    return FAINT if arrow.idle else RED if arrow.has(Tone.FLAW) else BLUE if arrow.carried else FLOW[view]

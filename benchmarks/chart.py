"""The README's chart: Shardwise's speed as a multiple of each peer's."""

import math
from fractions import Fraction

from matplotlib import style
from matplotlib.figure import Figure

FASTER, SLOWER, INK, FAINT, GRID = "#0969da", "#bc4c00", "#1f2328", "#59636e", "#e6e9ed"
STYLE = {"font.size": 9, "text.color": INK, "svg.hashsalt": "shardwise"}  # the salt fixes the SVG's ids
LINE_INCHES, GAP = 0.2, 0.7
TIMES = "\N{MULTIPLICATION SIGN}"


def speeds(row):
    ours = row["seconds"][row["ours"]]
    return {name: each / ours for name, each in row["seconds"].items() if name != row["ours"]}


def caption(row):
    ours = row["seconds"][row["ours"]]
    return f"{f'{ours * 1e3:.3g} ms' if ours < 1 else f'{ours:.3g} s'} on {row['hardware']}"


def draw(figures, path):
    """The scale is logarithmic, so that half the speed has as long a bar as twice the speed."""
    rows = [(label, caption(row), speeds(row)) for label, row in figures.items()]
    ratios = [ratio for *_, peers in rows for ratio in peers.values()]
    low, high = min(0.7, *ratios), max(2, *ratios)
    room = (high / low) ** 0.2  # for the numbers beside the bars
    low, high = low / room, high * room
    lines = sum(max(2, len(peers)) + GAP for *_, peers in rows)
    height = lines * LINE_INCHES + 0.7
    with style.context(["default", STYLE]):
        figure = Figure((10, height))
        axes = figure.add_axes((0.62, 0.3 / height, 0.36, 1 - 0.7 / height), xscale="log")
        ticks = [2.0**power for power in range(math.ceil(math.log2(low)), math.floor(math.log2(high)) + 1)]
        axes.set_xticks(ticks, [f"{Fraction(tick)}{TIMES}" for tick in ticks], color=FAINT)
        axes.set(xlim=(low, high), ylim=(lines, 0), yticks=[], axisbelow=True, frame_on=False)
        axes.minorticks_off()
        axes.tick_params(length=0)
        axes.grid(color=GRID)
        axes.axvline(1, color=INK, linewidth=1, zorder=3)
        title = "Shardwise's speed as a multiple of each peer's. Left of the line, the peer is faster."
        figure.text(0.015, 1 - 0.25 / height, title, size=11)
        top = GAP / 2
        for label, note, peers in rows:
            _draw_row(axes, top, label, note, peers)
            top += max(2, len(peers)) + GAP
        # An opaque background keeps the contrast on a dark page.
        figure.savefig(path, facecolor="white", metadata={"Date": None, "Creator": None})


def _draw_row(axes, top, label, note, peers):
    def write(across, down, text, **options):
        axes.annotate(text, (across, down), xycoords=("figure fraction", "data"), va="center", **options)

    axes.axhline(top - GAP / 2, xmin=-1.68, color=GRID, linewidth=0.8, clip_on=False)
    write(0.015, top + 0.5, label, weight="bold")
    write(0.015, top + 1.5, note, color=FAINT, size=8)
    for at, (peer, ratio) in enumerate(peers.items()):
        middle, is_faster = top + at + (0.5 if len(peers) > 1 else 1), ratio >= 1
        write(0.61, middle, peer, ha="right")
        axes.barh(middle, ratio - 1, 0.7, left=1, color=FASTER if is_faster else SLOWER)
        axes.annotate(
            f"{ratio:.{2 if ratio < 10 else 1}f}{TIMES}",
            (ratio, middle),
            (4 if is_faster else -4, 0),
            textcoords="offset points",
            ha="left" if is_faster else "right",
            va="center",
        )

"""The ratios of some rows as an SVG bar chart."""

import math
from html import escape

from bench.report import lead, two_digits

WIDTH, LABELS, RIGHT, TOP, STEP = 900, 450, 90, 52, 28
MET, MISSED, INK, GRID = "#2f6fb5", "#d9822b", "#1f2328", "#d8dee4"
TICKS = (1, 2, 5, 10, 20, 50, 100)


def text(x, y, words, anchor="start"):
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def line(x1, y1, x2, y2, color, width=1):
    return f'<path d="M{x1:.1f} {y1}L{x2:.1f} {y2}" stroke="{color}" stroke-width="{width}"/>'


def chart(rows):
    """Draw each row that has peers, with its result. The scale is logarithmic, and a bar starts at a ratio of 1."""
    bars = [(row, ratio) for row, result in rows if not row.is_share and (ratio := lead(row, result))]
    least = min([1, *(ratio.low for _, ratio in bars)])
    most = max([2, *(max(ratio.high, row.goal or 1) for row, ratio in bars)])
    bottom = TOP + STEP * len(bars)

    def place(ratio):
        return LABELS + (WIDTH - LABELS - RIGHT) * math.log(ratio / least) / math.log(most / least)

    key = "The line is the range of the rounds, and the tick is the goal. Orange bars miss their goal."
    shapes = [
        text(12, 20, "How many times as fast aifei is as its fastest peer, on a logarithmic scale."),
        text(12, 38, key),
    ]
    for tick in (tick for tick in TICKS if tick <= most):
        shapes += [
            line(place(tick), TOP, place(tick), bottom, GRID),
            text(place(tick), bottom + 16, f"{tick}x", "middle"),
        ]
    for number, (row, ratio) in enumerate(bars):
        y, missed = TOP + STEP * number + STEP // 2, ratio.middle < (row.goal or 0)
        shapes += [
            text(LABELS - 10, y + 4, row.title.replace("`", ""), "end"),
            line(place(1), y, place(ratio.middle), y, MISSED if missed else MET, 16),
            line(place(ratio.low), y, place(ratio.high), y, INK),
            text(WIDTH - RIGHT + 8, y + 4, f"{two_digits(ratio.middle, math.floor)}x{' missed' * missed}"),
        ]
        if row.goal:
            shapes.append(line(place(row.goal), y - 11, place(row.goal), y + 11, INK, 2))
    style = f'font-family="sans-serif" font-size="13" fill="{INK}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 28}" {style}>'
    return "\n".join([start, '<rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>\n"])

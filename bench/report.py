"""The results as Markdown tables, with the verdict of each row."""

import math
from statistics import median
from typing import NamedTuple

from bench.rows import GROUPS

COMPARISONS = ["Work", "aifei", "Compared with", "Ratio", "Goal"]


class Ratio(NamedTuple):
    """How many times better one trial is than another: by their medians, and in the worst and the best round."""

    middle: float
    low: float
    high: float


def two_digits(value, rounding=round):
    places = 1 - math.floor(math.log10(value))
    digits = rounding(round(value * 10**places, 6))
    shown = places - (digits == 100)  # Rounding may have reached the next power of ten.
    return f"{digits / 10**places:,.{max(shown, 0)}f}"


def spread(values, rounding=round):
    low, high = two_digits(min(values), rounding), two_digits(max(values), rounding)
    return low if low == high else f"{low}\N{EN DASH}{high}"


def compare(first, second, result):
    """Return the `Ratio` of two trials, or None if one of them has no figures."""
    if not all(result.samples.get(trial.name) and trial.name not in result.problems for trial in (first, second)):
        return None
    upper, lower = result.samples[first.name], result.samples[second.name]
    if first.unit != "/s":  # Of time and memory, less is better.
        upper, lower = lower, upper
    rounds = [one / other for one, other in zip(upper, lower, strict=True)]
    return Ratio(median(upper) / median(lower), min(rounds), max(rounds))


def lead(row, result):
    """Return the `Ratio` over the row's best rival. There is none if a rival failed, as it might have been the best."""
    ratios = [compare(row.ours, rival, result) for rival in row.rivals]
    return min(ratios) if all(ratios) else None


def shown(row, ratio):
    """Write a ratio as a factor or a share. It is rounded down, so that a near miss does not read as the goal."""
    return f"{math.floor(round(100 * ratio, 6))}%" if row.is_share else f"{two_digits(ratio, math.floor)}x"


def goal_of(row):
    return f"{row.goal:.0%}" if row.is_share else f"{row.goal:g}x"


def with_unit(trial, figure):
    return figure + (trial.unit if trial.unit == "/s" else f" {trial.unit}")


def verdict(row, ratio):
    return "**missed**" if ratio.middle < row.goal else "met" if ratio.low >= row.goal else "met, not in every round"


class Cells:
    """Makes the cells of tables, and collects their notes."""

    def __init__(self):
        self.notes = {}

    def figure(self, trial, result):
        if problem := result.problems.get(trial.name):
            text, note = problem.partition(":")[0], f"{trial.name} {problem.replace('`', '')}"
        else:
            text, note = with_unit(trial, spread(result.samples[trial.name])), result.notes.get(trial.name)
        return f"{text} (note {self.notes.setdefault(note, len(self.notes) + 1)})" if note else text

    def comparison(self, row, result):
        trials = [trial for trial in (*row.rivals, *row.beside) if trial.name in result.samples]
        others = "<br>".join(f"{trial.name} {self.figure(trial, result)}" for trial in trials)
        factor, outcome = "", "unknown"
        if ratio := lead(row, result):
            low = shown(row, ratio.low)[:-1]
            factor = f"**{shown(row, ratio.middle)}** ({low}\N{EN DASH}{shown(row, ratio.high)})"
            outcome = row.goal and verdict(row, ratio)
        goal = f"{goal_of(row)}: {outcome}" if row.goal else ""
        return [row.title, self.figure(row.ours, result), others, factor, goal]


def measured(groups, results):
    """Return the rows of these groups that have been measured, each with its result."""
    rows = [(row, results[name]) for name in groups if name in results for row in GROUPS[name]]
    return [(row, result) for row, result in rows if all(t.name in result.samples for t in (row.ours, *row.rivals))]


def markdown(head, body):
    return "\n".join(f"| {' | '.join(line)} |" for line in [head, ["---"] * len(head), *body])


def table(rows):
    """Return the table of these pairs of a row and its result, with its notes."""
    cells = Cells()
    body = markdown(COMPARISONS, [cells.comparison(row, result) for row, result in rows])
    return "\n".join([body, "", *(f"{number}. {note}" for note, number in cells.notes.items())]).strip()

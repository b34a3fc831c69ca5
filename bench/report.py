"""The results as Markdown tables, with the verdict of each row."""

import math
from statistics import median
from typing import NamedTuple

from bench.matrix import jobs, served
from bench.rows import FEATURES, GROUPS
from bench.samples import SHORT

LINEAR = 10  # If ten times the size costs more times than this, the matrix shows that in bold.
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


def duration(microseconds):
    unit, size = ("µs", 1) if microseconds < 995 else ("ms", 1e3) if microseconds < 995e3 else ("s", 1e6)
    return f"{two_digits(microseconds / size)}\N{NO-BREAK SPACE}{unit}"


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


def verdict(met, in_every_round):
    return "**missed**" if not met else "met" if in_every_round else "met, but not in every round"


class Cells:
    """Makes the cells of tables, and collects their notes."""

    def __init__(self):
        self.notes = {}

    def figure(self, trial, result):
        if problem := result.problems.get(trial.name):
            text, note = problem.partition(":")[0], f"{trial.name} {problem.replace('`', '')}"
        else:
            unit = trial.unit if trial.unit == "/s" else f" {trial.unit}"
            text, note = spread(result.samples[trial.name]) + unit, result.notes.get(trial.name)
        return f"{text} (note {self.notes.setdefault(note, len(self.notes) + 1)})" if note else text

    def comparison(self, row, result):
        trials = [trial for trial in (*row.rivals, *row.beside) if trial.name in result.samples]
        others = "<br>".join(f"{trial.name} {self.figure(trial, result)}" for trial in trials)
        shown, outcome = "", "unknown"
        if ratio := lead(row, result):  # It is rounded down, so that a near miss does not read as the goal.
            shown = f"**{two_digits(ratio.middle, math.floor)}x** ({spread(ratio[1:], math.floor)})"
            outcome = row.goal and verdict(ratio.middle >= row.goal, ratio.low >= row.goal)
        goal = f"{row.goal:g}x: {outcome}" if row.goal else ""
        return [row.title, self.figure(row.ours, result), others, shown, goal]

    def growth(self, row, result):
        """Return a cell of the matrix: the time at the small size, and how many times as much the large size takes."""
        small = row.rivals[0]
        if not (cost := compare(small, row.ours, result)):
            return self.figure(small if small.name in result.problems else row.ours, result)
        factor = f"{two_digits(cost.middle, math.ceil)}x"
        return (
            f"{duration(median(result.samples[small.name]))}<br>{factor if cost.middle <= LINEAR else f'**{factor}**'}"
        )

    def matrix(self, table, groups, results):
        """Return the head and the lines for the features of one table, `served` or `jobs`."""
        lines = []
        for name in (name for name in groups if name in table.FEATURES and name in results):
            found = {row.title: self.growth(row, result) for row, result in measured([name], results)}
            title, small = table.FEATURES[name].title, table.FEATURES[name].small
            lines.append([f"{title}: {small:,} and {10 * small:,}", *(found.get(key, "") for key in table.INTERFACES)])
        return ["Feature; what grows", *table.INTERFACES.values()], lines


def round_length(group, seconds):
    return round(seconds * SHORT, 6) if group in FEATURES else seconds


def measured(groups, results):
    """Return the rows of these groups that have been measured, each with its result."""
    rows = [(row, results[name]) for name in groups if name in results for row in GROUPS[name]]
    return [(row, result) for row, result in rows if all(t.name in result.samples for t in (row.ours, *row.rivals))]


def tables(rows, features=(), results=None):
    """Return a table of rows that compare, the two tables of the matrix for these features, and their notes."""
    cells, parts = Cells(), []
    for head, body in [
        (COMPARISONS, [cells.comparison(row, result) for row, result in rows]),
        cells.matrix(served, features, results),
        cells.matrix(jobs, features, results),
    ]:
        if body:
            parts.append("\n".join(f"| {' | '.join(line)} |" for line in [head, ["---"] * len(head), *body]))
    parts.append("\n".join(f"{number}. {note}" for note, number in cells.notes.items()))
    return "\n\n".join(parts).strip()

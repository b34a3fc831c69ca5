"""Writes the tables and the chart of docs/performance.md from bench/samples.json: `python -m bench.page`."""

import math
import re
import sys
import textwrap
from statistics import median, quantiles

from bench import report, samples
from bench.chart import chart
from bench.lab import ROOT
from bench.rows import FEATURES, GROUPS, SETS

PAGE = ROOT / "docs/performance.md"


def check(results):
    """Exit unless the samples are fit to publish."""
    if not results:
        sys.exit(f"There are no samples in {samples.PUBLISHED}.")
    for name, result in results.items():
        rounds, least = max(map(len, result.samples.values())), report.round_length(name, samples.SECONDS)
        if result.seconds < least or rounds < samples.ROUNDS:
            sys.exit(f"The group {name} has fewer than {samples.ROUNDS} rounds of {least:g} s.")


def describe_runs(results):
    """Say under which conditions the groups were measured, and which rows were not measured."""
    runs = {}
    for name, result in results.items():
        rounds = max(map(len, result.samples.values()))
        runs.setdefault(f"{rounds} rounds of {result.seconds:g} s. {result.conditions}", []).append(name)
    paragraphs = [f"For {', '.join(shortened(names))}: {run}" for run, names in runs.items()]
    if missing := [name for name, rows in GROUPS.items() if len(report.measured([name], results)) < len(rows)]:
        paragraphs.append(
            f"Some or all rows of these groups have no published figures: {', '.join(shortened(missing))}."
        )
    return "\n\n".join(textwrap.fill(paragraph, 120, break_on_hyphens=False) for paragraph in paragraphs)


def shortened(groups):
    """Return these names, with a set's name in place of all of its groups."""
    whole = {group: name for name, members in SETS.items() if members.keys() <= set(groups) for group in members}
    return dict.fromkeys(f"`{whole.get(group, group)}`" for group in groups)


def describe_matrix(results):
    """Return the matrix, and how much its rounds differ, for which its cells have no room."""
    rounds = [values for name in FEATURES if name in results for values in results[name].samples.values() if values]
    if len(rounds) < 2:
        return "No figures are published yet."
    widths = quantiles([100 * (max(values) - min(values)) / median(values) for values in rounds], n=10)
    half, most = math.ceil(widths[4]), math.ceil(widths[8])
    return (
        f"{report.tables([], FEATURES, results)}\n\n"
        f"The rounds of one cell and size differ by at most {half}% in half of all cases, and {most}% in nine of ten."
    )


def main():
    results = {name: result for name, result in samples.load(samples.PUBLISHED).items() if name in GROUPS}
    check(results)
    headline = report.measured(SETS["headline"], results)
    first = [(row, result) for row, result in headline if not row.is_minor]
    rest = [(row, result) for row, result in headline if row.is_minor] + report.measured(SETS["extra"], results)
    PAGE.with_suffix(".svg").write_text(chart(first), encoding="utf-8")
    parts = {
        "headline": f"{report.tables(first)}\n\n![The ratios of the table above, as bars](performance.svg)",
        "rest": report.tables(rest),
        "matrix": describe_matrix(results),
        "conditions": describe_runs(results),
    }
    generated = re.compile(r"(<!-- generated: (\w+) -->).*?(<!-- end -->)", re.DOTALL)
    page = generated.sub(lambda found: f"{found[1]}\n\n{parts[found[2]]}\n\n{found[3]}", PAGE.read_text("utf-8"))
    PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()

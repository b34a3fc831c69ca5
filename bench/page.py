"""Writes the tables and the chart of docs/performance.md from bench/samples.json: `python -m bench.page`."""

import re
import sys
import textwrap

from bench import report, samples
from bench.chart import chart
from bench.lab import ROOT
from bench.rows import GROUPS, SETS

PAGE = ROOT / "docs/performance.md"


def check(results):
    """Exit unless the samples are fit to publish."""
    if not results:
        sys.exit(f"There are no samples in {samples.PUBLISHED}.")
    for name, result in results.items():
        rounds = max(map(len, result.samples.values()))
        if result.seconds < samples.SECONDS or rounds < samples.ROUNDS:
            sys.exit(f"The group {name} has fewer than {samples.ROUNDS} rounds of {samples.SECONDS:g} s.")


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


def main():
    results = {name: result for name, result in samples.load(samples.PUBLISHED).items() if name in GROUPS}
    check(results)
    headline = report.measured(SETS["headline"], results)
    PAGE.with_suffix(".svg").write_text(chart(headline), encoding="utf-8")
    parts = {
        "headline": f"{report.table(headline)}\n\n![The ratios of the table above, as bars](performance.svg)",
        "rest": report.table(report.measured(SETS["extra"], results)),
        "conditions": describe_runs(results),
    }
    generated = re.compile(r"(<!-- generated: (\w+) -->).*?(<!-- end -->)", re.DOTALL)
    page = generated.sub(lambda found: f"{found[1]}\n\n{parts[found[2]]}\n\n{found[3]}", PAGE.read_text("utf-8"))
    PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()

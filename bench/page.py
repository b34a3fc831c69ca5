"""Writes the figures of docs/performance.md and README.md from bench/samples.json: `python -m bench.page`."""

import math
import re
import sys
import textwrap
from statistics import median

from bench import report, samples
from bench.chart import chart
from bench.lab import ROOT
from bench.rows import HEADLINE

PAGE, README = ROOT / "docs/performance.md", ROOT / "README.md"
PUBLISHED = [*HEADLINE, "real-work"]
# The README's columns, each with the contestants that can stand in it.
COLUMNS = {"Official SDK": ("mcp", "mcp-proxy"), "FastMCP": ("fastmcp",)}


def check(results):
    """Exit unless the samples are fit to publish."""
    if not results:
        sys.exit(f"There are no samples in {samples.PUBLISHED}.")
    for name, result in results.items():
        if result.seconds < samples.SECONDS or rounds_of(result) < samples.ROUNDS:
            sys.exit(f"The group {name} has fewer than {samples.ROUNDS} rounds of {samples.SECONDS:g} s.")


def rounds_of(result):
    return max(map(len, result.samples.values()))


def describe_runs(results):
    """Say under which conditions the groups were measured."""
    runs = {}
    for name, result in results.items():
        runs.setdefault(f"{rounds_of(result)} rounds of {result.seconds:g} s. {result.conditions}", []).append(name)
    paragraphs = [f"For {', '.join(names)}: {run}" if len(runs) > 1 else run for run, names in runs.items()]
    return "\n\n".join(textwrap.fill(paragraph, 120, break_on_hyphens=False) for paragraph in paragraphs)


def summary(rows):
    """Return the README's table: the medians of each row that has one of its peers, and the lead over the faster."""
    lines = []
    for row, result in rows:

        def figure(trial, result=result):
            return report.with_unit(trial, report.two_digits(median(result.samples[trial.name])))

        ratios = {trial: ratio for trial in row.trials[1:] if (ratio := report.compare(row.ours, trial, result))}
        peers = [next((trial for trial in ratios if trial.who in names), None) for names in COLUMNS.values()]
        if any(peers):
            lead = report.two_digits(min(ratios[peer] for peer in peers if peer).middle, math.floor)
            lines.append([row.title, figure(row.ours), *(figure(it) if it else "" for it in peers), f"{lead}x"])
    return report.markdown(["Work", "aifei", *COLUMNS, "Lead"], lines)


def fill(file, parts):
    generated = re.compile(r"(<!-- generated: (\w+) -->).*?(<!-- end -->)", re.DOTALL)
    text = generated.sub(lambda found: f"{found[1]}\n\n{parts[found[2]]}\n\n{found[3]}", file.read_text("utf-8"))
    file.write_text(text, encoding="utf-8")


def main():
    results = {name: result for name, result in samples.load(samples.PUBLISHED).items() if name in PUBLISHED}
    check(results)
    rows = report.measured(PUBLISHED, results)
    PAGE.with_suffix(".svg").write_text(chart(rows), encoding="utf-8")
    fill(PAGE, {"headline": report.table(rows), "conditions": describe_runs(results)})
    fill(README, {"summary": summary(rows)})


if __name__ == "__main__":
    main()

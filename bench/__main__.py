"""Times aifei beside its peers in interleaved rounds, saves every sample, and prints the results as Markdown."""

import argparse
import asyncio
import signal
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from bench import report, samples
from bench.lab import LOAD, NODE_PROGRAMS, ROOT, Lab, Skipped, pin
from bench.rows import GROUPS, SETS
from bench.work import Failed

PATIENCE = 25  # Seconds that a sample may take beyond its own, which includes the start of its processes.
WARM_UP, NODE_WARM_UP = 0.5, 4  # In lengths of a round. Node's compiler needs thousands of calls.


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", default=["headline"], help=f"groups, or the sets {', '.join(SETS)}")
    parser.add_argument("--rounds", type=int, default=samples.ROUNDS, help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=samples.SECONDS, help="of a round (default: %(default)s)")
    parser.add_argument("--samples", type=Path, default=ROOT / "results/samples.json", help="the file to add to")
    parser.add_argument("--resume", action="store_true", help="skip the groups that the file has, unless they failed")
    parser.add_argument("--list", action="store_true", help="only print the sets, their groups and their rows")
    options = parser.parse_args()
    if options.rounds < 1 or options.seconds <= 0:
        parser.error("--rounds and --seconds must be above zero")
    if unknown := set(options.names) - {*SETS, *GROUPS}:
        parser.error(f"there is no set or group {', '.join(sorted(unknown))}; --list shows them")
    options.groups = list(dict.fromkeys(group for name in options.names for group in SETS.get(name, [name])))
    return options


async def take_sample(lab, trial, seconds, result):
    """Return one figure, or None after putting the reason into `result`. A trial's first failure is only noted."""
    try:
        async with asyncio.timeout(PATIENCE + 2 * seconds):
            return await trial.measure(lab, trial, seconds)
    except Skipped as reason:
        problem = f"skipped: {reason}"
    except Exception as error:
        cause = error if isinstance(error, Failed) else repr(error)
        problem = " ".join(f"failed: {cause} {lab.last_words(trial)}".split())
    print(f"  {trial.name} {problem}", file=sys.stderr)
    if problem.startswith("failed") and trial not in lab.repeated:
        lab.repeated.add(trial)
        result.notes[trial.name] = f"One sample of {trial.name} was taken again, because it {problem}"
        return await take_sample(lab, trial, seconds, result)
    result.problems[trial.name] = problem
    return None


async def run_group(name, options, conditions):
    """Warm up all trials of these rows, and then let them take turns. Their processes last through all rounds."""
    trials = list(dict.fromkeys(trial for row in GROUPS[name] for trial in row.trials))
    seconds = options.seconds
    result = samples.Result(conditions, seconds, {trial.name: [] for trial in trials})
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder), result.notes) as lab:
        for trial in trials:
            length = NODE_WARM_UP if trial.who in NODE_PROGRAMS and trial.unit == "/s" else WARM_UP
            await take_sample(lab, trial, length * seconds, result)
        for _ in range(options.rounds):
            for trial in trials:
                if trial.name in result.problems:
                    continue
                if figure := await take_sample(lab, trial, seconds, result):
                    result.samples[trial.name].append(float(f"{figure:.4g}"))
            trials = trials[1:] + trials[:1]
    return result


async def run(options, results, conditions):
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    began = time.monotonic()
    for number, name in enumerate(options.groups, 1):
        if options.resume and name in results and not results[name].problems:
            continue
        result = results[name] = await run_group(name, options, conditions)
        samples.save(options.samples, results)
        figures = [f"{trial} {report.spread(values)}" for trial, values in result.samples.items() if values]
        place = f"[{number}/{len(options.groups)}, {time.monotonic() - began:.0f} s]"
        print(f"{place} {name}: {'; '.join(figures)}", file=sys.stderr)


def main():
    options = parse_options()
    if options.list:
        for name, groups in SETS.items():
            print(name, *(f"  {group}: {row.title}" for group in groups for row in GROUPS[group]), sep="\n")
        return 0
    results, conditions = samples.load(options.samples), samples.conditions()
    pin(LOAD)
    try:
        uvloop.run(run(options, results, conditions))
    except (KeyboardInterrupt, asyncio.CancelledError):
        print("Stopped. The finished groups are saved, and --resume goes on from there.", file=sys.stderr)
    print(report.table(report.measured(options.groups, results)))
    print(f"Every sample is in {options.samples}", file=sys.stderr)
    problems = [problem for name in options.groups if name in results for problem in results[name].problems.values()]
    return int(any(problem.startswith("failed") for problem in problems))


sys.exit(main())

"""What the benchmarks share."""

import json
import statistics
import time
from pathlib import Path

RESULTS = Path(__file__).parent / "results"


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def cpu_seconds(function):
    """Return the CPU time of a call, which other jobs on the machine disturb far less."""
    start = time.process_time()
    function()
    return time.process_time() - start


def median_seconds(functions, rounds, repeats=1, timer=seconds):
    """Time the functions in turn, after a warm-up, so that all meet the same machine."""
    samples = {name: [] for name in functions}
    for _ in range(rounds + 1):
        for name, function in functions.items():
            samples[name].append(statistics.median(timer(function) for _ in range(repeats)))
    return {name: statistics.median(values[1:]) for name, values in samples.items()}


def record(name, rows):
    """Print a benchmark's rows, and store them in results/NAME.jsonl."""
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    print(lines, end="")
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.jsonl").write_text(lines)


def add_missing(name, cases, measure):
    """Run `measure(**case)` for each case that results/NAME.jsonl lacks; return all its rows."""
    file = RESULTS / f"{name}.jsonl"
    file.touch()

    def stored():
        return [json.loads(line) for line in file.read_text().splitlines()]

    for case in cases:
        if not any(case.items() <= row.items() for row in stored()):
            line = json.dumps(case | measure(**case))
            with file.open("a") as stream:
                print(line, file=stream)
    return stored()

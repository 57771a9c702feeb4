#!/usr/bin/env python3
"""Simulates a load that rises and falls, and compares autoscalers with the smallest fixed fleet for its peak.

The arguments after `--` describe the workload at its peak, and go to every `kvloom simulate`. Each baseline is the best
of a sweep over its threshold and its scale-down window: the fewest worker-hours that keep the attainment, or else the
highest attainment.
"""

import argparse
import json
import math
import subprocess
from collections.abc import Callable
from typing import Any

Run = dict[str, Any]


def smallest(passes: Callable[[int], bool], guess: int) -> int:
    failed, passed = 0, guess
    while not passes(passed):
        if passed > 4096:
            raise SystemExit("no fleet meets the targets")
        failed, passed = passed, 2 * passed
    while passed - failed > 1:
        middle = (failed + passed) // 2
        failed, passed = (failed, middle) if passes(middle) else (middle, passed)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kvloom", help="the binary")
    parser.add_argument("workload", nargs="+", help="arguments of `kvloom simulate`")
    parser.add_argument("--swing", type=float, default=5)
    parser.add_argument("--period", type=float, default=3600)
    parser.add_argument("--attainment", type=float, default=0.9)
    parser.add_argument("--queue", type=float, nargs="*", default=[0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5])
    parser.add_argument("--in-flight", type=float, nargs="*", default=[], help="thresholds of that baseline")
    parser.add_argument("--windows", type=float, nargs="+", default=[60, 300, 600], help="of the baselines, in seconds")
    parser.add_argument("--peak", type=int, help="the fixed fleet for the peak, if it is known")
    args = parser.parse_args()

    def simulate(*flags: str) -> list[Run]:
        output = subprocess.check_output([args.kvloom, "simulate", "--json", *args.workload, *flags])
        return list(json.loads(output)["runs"])

    def is_good(run: Run) -> bool:
        return bool(run["attainment"] >= args.attainment)

    peak = args.peak or smallest(lambda workers: is_good(simulate(f"--workers={workers}")[0]), 16)
    wave = [f"--swing={args.swing}", f"--period={args.period}"]
    [fixed] = simulate(*wave, f"--workers={peak}")

    def show(name: str, run: Run) -> None:
        hours, share = run["worker_hours"], run["worker_hours"] / fixed["worker_hours"]
        print(f"{run['attainment']:14.1%} {hours:13.2f} {share:9.1%} {run['hit_rate']:9.1%}  {name}", flush=True)

    print("within targets  worker-hours  of fixed  hit rate")
    show(f"{peak} workers", fixed)
    # Every autoscaler starts at the trough's share of the fixed fleet, and may grow to twice that fleet.
    scaled = [*wave, f"--workers={math.ceil(peak / args.swing) + 1}", f"--max-workers={2 * peak}"]
    show("kvloom", simulate(*scaled, f"--attainment={args.attainment}", "--autoscale=kvloom")[0])
    for signal, thresholds in [("queue", args.queue), ("in-flight", args.in_flight)]:
        signals = ",".join(f"{signal}={threshold}" for threshold in thresholds)
        runs = [
            (f"{run['name'].split()[-1]}, window {window:g} s", run)
            for window in (args.windows if thresholds else [])
            for run in simulate(*scaled, f"--autoscale={signals}", f"--scale-down-window={window}")
        ]
        if good := [(name, run) for name, run in runs if is_good(run)]:
            show(*min(good, key=lambda named: named[1]["worker_hours"]))
        elif runs:
            show(*max(runs, key=lambda named: named[1]["attainment"]))


if __name__ == "__main__":
    main()

"""Compares Berth with the real kube-scheduler on many random clusters."""

import argparse
import sys

from cluster.lab.sandbox import Sandbox
from tests.differential.compare import Tally, compare

parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
parser.add_argument("--first-seed", type=int, default=0)
parser.add_argument("--clusters", type=int, default=100)
parser.add_argument("--pods", type=int, default=60, help="for each cluster")
options = parser.parse_args()

tally = Tally()
with Sandbox() as sandbox:
    for seed in range(options.first_seed, options.first_seed + options.clusters):
        compare(sandbox, seed, options.pods, tally)
        print(f"seed {seed}: {len(tally.unexplained)} unexplained so far", file=sys.stderr)
print(tally.report())
sys.exit(bool(tally.unexplained))

"""Play many seeded stories: python -m tests.world --seeds N [--first S]"""

import argparse
import sys
import traceback
from collections import defaultdict

from tests.world.fault import Fault
from tests.world.safeguards import SAFEGUARDS
from tests.world.stories import Story


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.world", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many stories to play")
    parser.add_argument("--first", type=int, default=0, help="the first story's seed")
    parser.add_argument("--without", choices=SAFEGUARDS, help="a safeguard to remove")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.seeds)
    if not options.without:
        return play(seeds)
    safeguard = SAFEGUARDS[options.without]
    with safeguard.removed():
        return play(seeds, getattr(safeguard.play, "features", None))


def play(seeds, features=None):
    failures, evictions = defaultdict(list), 0
    for seed in seeds:
        story = Story(seed, features)
        try:
            story.play()
        except Fault as fault:
            failures[fault.kind].append((len(story.world.story), seed, story, str(fault)))
        except Exception as error:
            found = (
                len(story.world.story),
                seed,
                story,
                "".join([*traceback.format_tb(error.__traceback__, -4), repr(error)]),
            )
            failures[type(error).__name__].append(found)
        evictions += len(story.world.evicted)

    for found in failures.values():
        found.sort(key=lambda each: each[:2])
        _, seed, story, what = found[0]
        print(f"Seed {seed}", *story.world.story, f"{story.world.api.now:6g} s  {what}\n", sep="\n")
    for kind, found in failures.items():
        print(f"{kind}: {len(found)}, the shortest first:", *(each[1] for each in found[:12]))
    clean = len(seeds) - sum(map(len, failures.values()))
    print(f"{clean} of {len(seeds)} stories were clean. Berth evicted {evictions} pods.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

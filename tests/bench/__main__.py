"""./dev bench [--runs N] [NAME...]"""

import argparse
import sys

from bench import data, extraction, forks, maps, workers

BENCHES = {**forks.BENCHES, **workers.BENCHES, **maps.BENCHES, **data.BENCHES, **extraction.BENCHES}


def main():
    parser = argparse.ArgumentParser(prog="./dev bench")
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(BENCHES)}")
    parser.add_argument("--runs", type=int, default=9, help="runs of each cell")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHES):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    print("| Work | xspawn | Peer | Ratio | Target | Met |\n|---|---|---|---|---|---|")
    met = True
    for name in options.names or BENCHES:
        for row in BENCHES[name](options.runs):
            print(row, flush=True)
            met &= row.met
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())

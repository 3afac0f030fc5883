"""Runs f. Exported from a notebook, with Python 3.12."""

import argparse
import pickle
from pathlib import Path

SAVED = Path(__file__).with_name("out_data")

noise = pickle.loads((SAVED / "noise.pkl").read_bytes())


def f(): return noise[0]


def main():
    parser = argparse.ArgumentParser(
        description=f.__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.parse_args()
    result = f()
    if result is not None:
        print(result)


if __name__ == "__main__":
    main()

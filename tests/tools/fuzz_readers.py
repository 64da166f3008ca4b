"""Give the readers many damaged and hostile files. Each must be read or refused, with no traceback."""

import argparse

from tests.support.mutations import fault_with


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20_000)
    faults = [print(f"seed {seed}: {it}") for seed in range(parser.parse_args().seeds) if (it := fault_with(seed))]
    print(f"{len(faults)} faults")
    return bool(faults)


if __name__ == "__main__":
    raise SystemExit(main())

"""The bundle's `__main__`: unpack it into a temporary folder, and start the check there."""

import argparse
import json
import platform
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path


def parse_arguments():
    parser = argparse.ArgumentParser(description="Check on this GPU that recording changes no token and adds no wait.")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a new or empty folder for the results")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries the bundle with no GPU")
    parser.add_argument("--timeout", type=float, default=480, help="seconds for all runs together (default: 480)")
    arguments = parser.parse_args()
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"{arguments.output} can't be made: {error.strerror}. Choose another -o.")
    if any(arguments.output.iterdir()):
        parser.error(f"{arguments.output} is not empty, and earlier results are kept. Choose another -o.")
    return arguments


def main():
    arguments = parse_arguments()
    with zipfile.ZipFile(sys.argv[0]) as archive, tempfile.TemporaryDirectory(prefix="gpu-check-") as name:
        wanted = json.loads(archive.read("bundle.json"))["python"]
        own = ".".join(platform.python_version_tuple()[:2])
        if (own, sys.platform, platform.machine()) != (wanted, "linux", "x86_64"):
            print(
                f"error: this bundle is for Python {wanted} on linux x86_64, and this is {own} on {sys.platform} "
                f"{platform.machine()}. Build one with --python {own}, or run it with another Python.",
                file=sys.stderr,
            )
            return 2
        bundle = Path(name, "bundle")
        with archive.open("files.tar.xz") as packed, tarfile.open(fileobj=packed, mode="r|xz") as files:
            files.extractall(bundle, filter="data")
        archive.extract("bundle.json", bundle)
        sys.path.insert(0, str(bundle))
        from carried import check

        return check.main(bundle, Path(name), arguments)


if __name__ == "__main__":
    sys.exit(main())

"""Installs programs from conda-forge in a folder, with no conda on the machine."""

import argparse
import asyncio
import os

from rattler import VirtualPackage, install, solve


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("packages", nargs="+", help="such as etcd=3.4")
    args = parser.parse_args()
    records = await solve(["conda-forge"], args.packages, virtual_packages=VirtualPackage.detect())
    await install(records, args.folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(main())
    # rattler's threads outlive its calls, and abort the process if they meet an interpreter that is shutting down.
    os._exit(0)

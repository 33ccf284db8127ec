"""The command: chooses sections, shares out the time, and prints the table."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

_TOTAL_SECONDS = 570


def main() -> None:
    deadline = time.monotonic() + _TOTAL_SECONDS
    parser = argparse.ArgumentParser("gpu_check")
    parser.add_argument("sections", nargs="*", help="Run only these.")
    parser.add_argument("--small", action="store_true", help="Tiny sizes, interpreted on the CPU.")
    options = parser.parse_args()
    os.environ.update(HF_HUB_OFFLINE="1")
    os.environ["TRITON_INTERPRET"] = str(int(options.small))
    from gpu_check import sections  # Triton must see the environment first.
    from gpu_check.scale import FULL, SMALL

    scale = SMALL if options.small else FULL
    with tempfile.TemporaryDirectory() as folder:
        # Every start makes its checks, whatever ran here before, and leaves no record behind.
        os.environ["TAILRACE_CACHE_DIR"] = folder
        machine = scale.describe_machine()
        known = sections.by_name(scale, Path(folder))
        if unknown := set(options.sections) - set(known):
            parser.error(f"unknown sections {sorted(unknown)}; there are {list(known)}")
        rows = [["Check", "Result", "Figure or cause"], ["---"] * 3]
        chosen = {name: known[name] for name in options.sections or known}
        rows += sections.run_sections(chosen, deadline, scale.processes())
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    print(f"{machine}\n")
    for row in rows:
        print("|", " | ".join(map(str.ljust, row, widths)), "|")
    sys.exit(any(row[1] == "FAILED" for row in rows))


if __name__ == "__main__":
    main()

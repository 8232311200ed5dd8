"""The modules that one PNG passes through, from opening its file to its row in the journal.

    python benchmarks/trace_modules.py

A module counts if any of its functions is called more often for five images than for two. What runs once
for a batch of rows, as in score/recorder.py, does not count.
"""

import math
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path

import uctk
from uctk.core.pictures import write_image
from uctk.data.simulate import phantom
from uctk.score import recorder

PACKAGE = Path(uctk.__file__).parent


def calls(images: int) -> Counter[tuple[str, str]]:
    counts: Counter[tuple[str, str]] = Counter()
    active = False

    def profile(frame, event, _):
        nonlocal active
        code = frame.f_code
        if code.co_name == "record_results" and event in ("call", "return"):
            active = event == "call"
        if active and event == "call" and code.co_filename.startswith(str(PACKAGE)):
            counts[Path(code.co_filename).relative_to(PACKAGE).as_posix(), code.co_qualname] += 1

    with tempfile.TemporaryDirectory() as folder:
        for index in range(images):
            write_image(Path(folder, f"in/{index}.png"), phantom(1)[0])
        threading.setprofile(profile)
        sys.setprofile(profile)
        uctk.score_folder(f"{folder}/in", f"{folder}/out")
        sys.setprofile(None)
        threading.setprofile(None)
    return counts


def main() -> None:
    recorder._COMMIT_SECONDS = math.inf  # One batch, however slow the machine.
    calls(2)  # It imports and compiles.
    functions: dict[str, list[str]] = {}
    for module, function in calls(5) - calls(2):
        functions.setdefault(module, []).append(function)
    for module, names in functions.items():
        print(f"{module}: {', '.join(name for name in names if '<' not in name)}")
    print(len(functions), "modules")


if __name__ == "__main__":
    main()

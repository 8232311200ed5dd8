"""Which classes have a left and a right, so that a mirror would swap them."""

import re
from collections.abc import Sequence

_SIDE_IN_A_NAME = re.compile(r"(?<![a-z])(left|right)(?![a-z])|(?<![A-Z])(Left|Right)(?![a-z])|LEFT|RIGHT")


def sided_classes(classes: Sequence[str]) -> list[str]:
    return [name for name in classes if _SIDE_IN_A_NAME.search(name)]

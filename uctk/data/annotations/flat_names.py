"""File names that put each label on its image in CVAT, whether files, a folder or its contents are uploaded.

CVAT looks a label's image up by its path less the extension. If there is none, it takes the image's id
for the number of a frame, and by default it numbers frames in the order of their paths. An upload of
single files loses the folders, and with them that order.
"""

import os
import re
from collections import Counter
from collections.abc import Sequence

_SLASH = "~~"
_ADDED_EXTENSION = re.compile(rf"{_SLASH}\.\w+$")


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]


def flat_names(names: Sequence[str]) -> dict[str, str]:
    """Each name as CVAT is to have it. They stay as they are where no upload can confuse them."""
    files = [name.rpartition("/")[2] for name in sorted(names)]
    if files == sorted(files) and len(set(map(_stem, files))) == len(files):
        return {name: name for name in names}
    stems = Counter(map(_stem, names))
    return {
        name: name.replace("/", _SLASH)
        + (_SLASH + os.path.splitext(name)[1] if stems[_stem(name)] > 1 else "")
        for name in names
    }


def unflattened(name: str) -> str:
    return _ADDED_EXTENSION.sub("", name).replace(_SLASH, "/")

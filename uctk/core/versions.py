"""What all stored formats share: strict records, and one check of the version."""

import msgspec

from uctk.core.errors import UctkError


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Base of everything that is stored as JSON."""


def check_version(found: object, newest: int, source: object) -> None:
    """Every version up to `newest` opens."""
    if found not in range(1, newest + 1):
        raise UctkError(
            f"{source} has format version {found}, and this uctk reads up to version {newest}. Upgrade uctk."
        )

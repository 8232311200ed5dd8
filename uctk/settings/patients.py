"""Which inputs come from one patient."""

from typing import Annotated

from uctk.settings.base import Settings


class GroupSettings(Settings, frozen=True):
    heading = "Patients"

    group_pattern: Annotated[
        str | None, "A regular expression whose first group finds the patient in a path."
    ] = None
    groups: Annotated[str | None, "A table with a `path` column and a column of patients."] = None
    group_column: Annotated[str, "The name of that column."] = "patient"
    one_per_patient: Annotated[bool, "States that no patient has more than one file."] = False

"""The base class of all settings, and the kinds of value that they share."""

import functools
import typing
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from uctk.core.errors import UctkError

MAX_PASSES = 256
DEFAULT_PASSES = 10
DEFAULT_SIZE = 256
DEFAULT_DROPOUT = 0.3
Count = Annotated[int, Meta(ge=1)]
Passes = Annotated[int, Meta(ge=1, le=MAX_PASSES)]
Seed = Annotated[int, Meta(ge=0, lt=2**31)]
Side = Annotated[int, Meta(ge=32, le=2048)]
Size = Annotated[tuple[Side, ...], Meta(min_length=1, max_length=2)]
Rate = Annotated[float, Meta(ge=0, lt=1)]
Share = Annotated[float, Meta(ge=0, le=1)]
Fraction = Annotated[float, Meta(gt=0, lt=1)]
Positive = Annotated[float, Meta(gt=0, le=1e6)]
NonNegative = Annotated[float, Meta(ge=0, le=1e6)]
Device = Literal["auto", "cpu", "cuda"]
LabelFormat = Literal["coco", "yolo", "voc", "cvat", "labelme", "label-studio", "masks"]


@functools.cache
def hints(cls: type[msgspec.Struct]) -> dict[str, Any]:
    """Each field's type, annotated with its help text."""
    annotations = typing.get_type_hints(cls, include_extras=True)
    return {name: annotations[name] for name in cls.__struct_fields__}


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Checks each value against its annotation, however the object was made."""

    heading: ClassVar[str] = "Other options"
    """Under which the help lists its options."""
    headings: ClassVar[dict[str, str]] = {}
    """The options that are listed under another."""

    def __post_init__(self) -> None:
        for name, hint in hints(type(self)).items():
            value = getattr(self, name)
            try:
                msgspec.structs.force_setattr(self, name, msgspec.convert(value, hint))
            except msgspec.ValidationError as error:
                raise UctkError(f"{name.replace('_', '-')} cannot be {value!r}: {error}") from None

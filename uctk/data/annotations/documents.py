"""Small pieces that several formats write alike."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree as xml

import msgspec

from uctk.core.errors import UctkError
from uctk.data.tables import read_text

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]")


def put(path: Path, data: bytes) -> None:
    """Not atomic: a set of labels is written into a new folder, which is then moved into place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def put_lines(path: Path, lines: Iterable[str]) -> None:
    put(path, "".join(f"{line}\n" for line in lines).encode())


def put_json(path: Path, value: Any) -> None:
    put(path, msgspec.json.encode(value))


def put_xml(path: Path, root: xml.Element, declared: bool = True) -> None:
    xml.indent(root)
    text = xml.tostring(root, "unicode")
    if forbidden := _NOT_XML.search(text):
        raise UctkError(f"XML cannot hold the character {forbidden[0]!r}, which is in a name. Rename it.")
    put_lines(path, ['<?xml version="1.0" encoding="utf-8"?>', text] if declared else [text])


def element(parent: xml.Element, tag: str, **children: object) -> xml.Element:
    """A new element whose children hold text."""
    made = xml.SubElement(parent, tag)
    for name, value in children.items():
        xml.SubElement(made, name).text = str(value)
    return made


def number(value: float) -> str:
    return f"{value:.4f}".rstrip("0").rstrip(".")


def read_lines(path: Path) -> list[str]:
    return [line for raw in read_text(path).splitlines() if (line := raw.strip())]

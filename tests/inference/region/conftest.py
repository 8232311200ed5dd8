import pytest

from uctk.inference.region import tiles


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """A test's network is so small that one tile would hold its whole image."""
    monkeypatch.setattr(tiles, "_LEAST_WORK", 1)
    monkeypatch.setattr(tiles, "_FEWEST_CELLS", 6)

"""What an audit proves, and how the review page is served."""

from typing import Annotated

from msgspec import Meta

from uctk.settings.base import Seed, Settings

DEFAULT_RISK = 0.1
DEFAULT_BUDGET = 200
MAX_BUDGET = 2000


class AuditSettings(Settings, frozen=True):
    heading = "The audit"

    risk: Annotated[
        Annotated[float, Meta(ge=0.005, le=0.5)] | None,
        f"The share of certified masks that may be bad. Default: the audit's own, at first {DEFAULT_RISK}.",
    ] = None
    budget: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_BUDGET)] | None,
        f"The most decisions to ask for in all. Default: the audit's own, at first {DEFAULT_BUDGET}.",
    ] = None
    learn: Annotated[
        Annotated[int, Meta(ge=0, le=MAX_BUDGET)],
        "Spend this many of a new audit's decisions, 40 or more, on finding the score that ranks best.",
    ] = 0
    restart: Annotated[bool, "Begin a new audit of the masks as they are now. Decisions are kept."] = False
    seed: Annotated[Seed | None, "Seeds a new audit's draws. Default: a random one."] = None


class ServeSettings(Settings, frozen=True):
    heading = "The server"

    port: Annotated[Annotated[int, Meta(ge=0, le=65535)], "The port on 127.0.0.1. 0 takes a free one."] = 0
    reviewer: Annotated[str | None, "The name that the page offers for decisions. Default: your login."] = (
        None
    )

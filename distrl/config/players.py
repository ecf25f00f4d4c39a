"""The settings for envs of several players."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from distrl.config.values import Auto, Count, Fraction, Positive, Section
from distrl.redaction import mapped

Opponents = str | Annotated[dict[str, Positive], Field(min_length=1)]


class PlayerSettings(Section):
    teams: (
        Annotated[list[Annotated[list[str], Field(min_length=1)] | str], Field(min_length=1)] | Auto
    ) = "auto"
    """Lists of players' names or patterns. `auto` is one team if all get the same reward, and two
    if two players' rewards cancel."""
    opponents: Opponents = "self"
    """Whom the learning team meets: `self` (its latest weights and past ones), `random`, a policy,
    a run or `file.py:function`; or a mapping of these to shares."""
    latest_share: Fraction = 0.5
    """Of the games against `self`, the share against the latest weights."""
    pool_size: Annotated[Count, Field(le=200)] = 10
    """The past policies that are kept as opponents."""
    pool_every_steps: Count = 20_000
    """Steps between two of those."""

    @field_validator("teams", mode="before")
    @classmethod
    def _as_names(cls, given: Any) -> Any:
        """A player may be known by a number."""
        return mapped(lambda _, one: str(one) if type(one) is int else one, given)

"""The settings for learning from logs."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from distrl.config.values import Auto, Positive, Section

MINARI, IN_PYTHON = "minari:", "python:table"
"""What leads the id of a Minari dataset; and the path of a table that was passed as `data=`."""
COLUMNS = ("observation", "action", "reward", "episode", "time", "terminated", "probability")
_SECONDS = {"ms": 0.001, "s": 1, "min": 60, "h": 3600, "d": 86_400}


class DataSettings(Section):
    fixed = ("held_out",)

    path: str | None = None
    """Logs to learn from: a CSV or Parquet file, a folder or pattern of them, or `minari:ID`."""
    observation: list[str] = Field(default_factory=list)
    """The columns that hold what was seen. With no columns, the file is distrl's own Parquet."""
    action: list[str] = Field(default_factory=list)
    """The columns that hold what was then done."""
    reward: str | None = None
    """The column with the reward that followed."""
    episode: str | None = None
    """The column that says which episode a row is of."""
    time: str | None = None
    """The column of dates or numbers that orders the rows. Without it, they are in order."""
    terminated: str | bool = True
    """A column that is true where an episode really ended. With `true`, each last row of
    `data.episode` did. With `false`, episodes were only cut."""
    probability: str | None = None
    """For discrete actions: the column with the chance that the logged action had."""
    categories: list[str] = Field(default_factory=list)
    """Columns whose values are codes, though they look like numbers."""
    max_gap: Positive | Auto | None = "auto"
    """The longest pause between two rows that follow on: in seconds or in `data.time`'s own unit,
    or such as `15min`, `2h` or `1d`. `auto` is 1.5 times the usual pause or, if pauses are
    irregular, ten times a long one."""
    dates: Literal["auto", "day_first", "month_first", "year_first"] = "auto"
    """How to read a date such as 01/02/2024. `auto` asks if the order of the rows depends on it."""
    held_out: Annotated[float, Field(ge=0, le=0.9)] = 0.35
    """The share of the episodes that is kept from training, to choose the policy and estimate its
    value. Of large logs, less is needed."""
    share: Annotated[Positive, Field(lt=1)] | None = None
    """Trains in the env, and takes this share of each batch from the logs."""

    @field_validator("observation", "action", "categories", mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        """A column may have a number for a name."""
        names = given if isinstance(given, list) else [] if given is None else [given]
        return [str(one) if type(one) in (int, float) else one for one in names]

    @field_validator("max_gap", mode="before")
    @classmethod
    def _in_seconds(cls, given: Any) -> Any:
        found = re.fullmatch(r"(\d+\.?\d*) ?(ms|s|min|h|d)", str(given))
        return float(found[1]) * _SECONDS[found[2]] if found else given

    @property
    def names_columns(self) -> bool:
        return bool(self.observation or self.action or self.reward)

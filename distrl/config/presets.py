"""The configs that ship with distrl."""

from dataclasses import dataclass
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
# A wheel holds them inside the package, and a clone beside it.
FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
KINDS = ("Starting points, for your own env or logs", "Tuned presets", "Benchmarks")


@dataclass(frozen=True)
class Preset:
    name: str
    about: str
    needs: str
    reaches: str

    @property
    def kind(self) -> str:
        """One of `KINDS`."""
        is_open = self.needs.partition(",")[0] in ("env.id", "data.path")
        return KINDS[0 if is_open else 2 if self.name.startswith("bench-") else 1]


def files() -> dict[str, Path]:
    return {file.stem: file for file in sorted(FOLDER.glob("*.yaml"), key=lambda file: file.stem)}


def describe_all() -> list[Preset]:
    """Each preset's file opens with three comments: what it is, `Needs:` and `Reaches:`."""
    presets = []
    for name, file in files().items():
        about, needs, reaches = file.read_text(encoding="utf-8").splitlines()[:3]
        presets.append(
            Preset(
                name,
                about.removeprefix("# "),
                needs.removeprefix("# Needs: "),
                reaches.removeprefix("# Reaches: "),
            )
        )
    return presets

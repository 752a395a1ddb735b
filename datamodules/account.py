"""What became of every row that was read."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from datamodules.errors import UserError


@dataclass
class Account:
    unit: str = "rows"
    read: int = 0
    left_out: Counter[str] = field(default_factory=Counter)
    """By reason. A reason is worded to follow a number, as in "12 without a title"."""
    columns: dict[str, str | None] = field(default_factory=dict)
    """By our name of a column, the header that it was read from, or None if the prompt's field has none."""
    split: str | None = None
    """How the rows were split, where that is our doing."""
    _lost: int = 0

    def leave_out(self, reason: str, count: int = 1, intended: bool = False) -> None:
        """Leaving rows out is `intended` where nothing is lost by it, as with repeats."""
        if count:
            self.left_out[reason] += int(count)
            self._lost += 0 if intended else int(count)

    def check(self, path: Path, most_share: float) -> None:
        if self._lost > most_share * self.read or self.left_out.total() == self.read:
            reasons = "; ".join(f"{count:,} {reason}" for reason, count in self.left_out.most_common())
            columns = ", ".join(f"{name} from '{header}'" for name, header in self.columns.items() if header)
            raise UserError(
                f"{path}: {self.left_out.total():,} of {self.read:,} {self.unit} would be left out: {reasons}. "
                f"It was read with {columns}. Mend the file or `columns`, or accept this with --set max_left_out=1."
            )

    def summary(self) -> dict[str, Any]:
        return {
            "unit": self.unit,
            "read": self.read,
            "used": self.read - self.left_out.total(),
            "left_out": dict(sorted(self.left_out.items())),
            "columns": self.columns,
            "split": self.split,
        }

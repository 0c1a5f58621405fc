"""What a PRM's folder holds beside its weights."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import ValidationError

from rlprm.errors import UserError
from rlprm.files.text import read_text
from rlprm.knowledge.base import load_knowledge
from rlprm.runs.atomic import write_text
from rlprm.scorers.calibration import Calibration
from rlprm.settings import Settings
from rlprm.types import Passage

FORMAT = 2
"""Format 1 is an encoder, with no `kind` and no `calibration`, that reads no options."""
SETTINGS_FILE, _KNOWLEDGE_FILE = "prm.json", "knowledge.jsonl"

Section = TypeVar("Section", bound=Settings)


@dataclass(frozen=True)
class SavedPrm:
    folder: Path
    kind: str
    settings: dict[str, Any]
    calibration: Calibration = field(default_factory=Calibration)

    @classmethod
    def read(cls, folder: str | Path) -> Self:
        file = Path(folder, SETTINGS_FILE)
        if not file.is_file():
            raise UserError(
                f"{folder} is not a PRM: it has no {SETTINGS_FILE}. A run's summary.json names its PRM's folder."
            )
        try:
            fields = json.loads(read_text(file))
            version, kind = fields.pop("format", None), fields.pop("kind", "encoder")
            calibration = Calibration(**fields.pop("calibration", {}))
        except (ValueError, TypeError, AttributeError):
            raise UserError(f"{file} is damaged. Restore it, or train the PRM again.") from None
        if version not in range(1, FORMAT + 1):
            raise UserError(f"{folder} is a PRM of format {version}, and this release reads {FORMAT}. Upgrade rlprm.")
        return cls(Path(folder), kind, fields | ({"read_options": False} if version == 1 else {}), calibration)

    def settings_as(self, section: type[Section]) -> Section:
        try:
            return section(**self.settings)
        except ValidationError as error:
            problem = error.errors()[0]
            raise UserError(f"{self.folder / SETTINGS_FILE}: {problem['loc']}: {problem['msg']}.") from None

    def knowledge(self, other: str | Path | None = None) -> list[Passage]:
        """The knowledge base saved with it, unless another is given."""
        own = self.folder / _KNOWLEDGE_FILE
        return load_knowledge(other or own) if other or own.exists() else []

    def write(self, knowledge: Sequence[Passage] = ()) -> None:
        if knowledge:
            write_text(self.folder / _KNOWLEDGE_FILE, "".join(json.dumps(asdict(each)) + "\n" for each in knowledge))
        fields = {"format": FORMAT, "kind": self.kind, **self.settings, "calibration": self.calibration.model_dump()}
        write_text(self.folder / SETTINGS_FILE, json.dumps(fields, indent=2) + "\n")

"""Knowledge bases: JSON Lines files of entries with `text`, and optionally `id` and `title`."""

from pathlib import Path

from rlprm.errors import UserError
from rlprm.files.records import Record, read_records
from rlprm.types import Passage


def load_knowledge(path: str | Path) -> list[Passage]:
    """The entries of a file, or of every `.jsonl` file under a folder, in a fixed order."""
    path = Path(path).expanduser()
    passages = []
    first_use: dict[str, str] = {}
    for name, file in _files(path).items():
        for number, record in enumerate(read_records(file), start=1):
            passage = _passage(record, default_id=f"{name}:{number}")
            if passage.id in first_use:
                raise UserError(
                    f"{record.where}: the id '{passage.id}' is already used at {first_use[passage.id]}. "
                    "Give each entry its own id."
                )
            first_use[passage.id] = record.where
            passages.append(passage)
    if not passages:
        raise UserError(f'{path}: no entries found. Write lines such as {{"text": "..."}} in a .jsonl file.')
    return passages


def _files(path: Path) -> dict[str, Path]:
    """Files by the name that their entries' default ids carry. Hidden ones are editors' backups and the like."""
    if not path.is_dir():
        return {path.stem: path}
    found = sorted(file.relative_to(path) for file in path.rglob("*") if file.suffix.lower() == ".jsonl")
    return {
        file.with_suffix("").as_posix(): path / file
        for file in found
        if not any(part.startswith(".") for part in file.parts)
    }


def _passage(record: Record, default_id: str) -> Passage:
    fields = {key.strip().lower(): value for key, value in record.fields.items() if value is not None}
    text = fields.get("text")
    if not isinstance(text, str) or not text.strip():
        raise UserError(f"{record.where}: the entry has no text. Put its words, as a string, under the key 'text'.")
    text, title = text.strip(), str(fields.get("title", "")).strip()
    if not text.casefold().startswith(title.casefold()):
        text = f"{title}: {text}"
    return Passage(id=str(fields.get("id", "")).strip() or default_id, text=text)

"""Model cards, in the Hub's format. They say what was measured, and leave the licence to the model's owner."""

from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

from rlprm.files.text import markdown_literal
from rlprm.files.yaml import dump_yaml
from rlprm.runs.atomic import write_text

CARD = "README.md"


def write_card(folder: Path, title: str, base: str, facts: Mapping[str, object], usage: str, limits: str) -> None:
    """Empty facts are left out. `usage` is Python, in which FOLDER stands for the folder."""
    is_adapter = (folder / "adapter_config.json").is_file()
    metadata = {"library_name": "peft" if is_adapter else "transformers", "tags": ["rlprm"]}
    rows = {"Base model": shareable(base), **facts, "Made with": f"rlprm {version('rlprm')}"}
    sections = [
        f"---\n{dump_yaml(metadata | ({'base_model': base} if shareable(base) == base and '/' in base else {}))}---",
        f"# {title}",
        "\n".join(f"- {name}: {markdown_literal(str(value))}" for name, value in rows.items() if value),
        f"## Use\n\n```python\n{usage}\n```",
        f"## Limits\n\n{limits}",
    ]
    write_text(folder / CARD, "\n\n".join(sections) + "\n")
    (folder / "training_args.bin").unlink(missing_ok=True)  # a pickle, which only a checkpoint has a use for


def shareable(source: str) -> str:
    """A hub name; or the last part of a path, since the rest tells of its owner's machine."""
    return Path(source).name if Path(source).is_absolute() or Path(source).exists() else source

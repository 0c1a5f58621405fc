"""`rlprm init`: copy the bundled files out for editing."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from rlprm.errors import UserError
from rlprm.files.bundled import BUNDLED

_PATTERNS = ("recipes/*.yaml", "rewards/*.*", "trainers/*.*", "launch/*.yaml", "launch/slurm*.sh")


def init(folder: Annotated[Path, typer.Argument(help="Where to put them; nothing there is overwritten.")]) -> None:
    """Copy the recipes, presets and launch configs into a folder."""
    files = [path.relative_to(BUNDLED) for pattern in _PATTERNS for path in sorted(BUNDLED.glob(pattern))]
    if taken := [file for file in files if (folder / file).exists()]:
        raise UserError(f"{folder / taken[0]} exists already. Choose another folder.")
    try:
        for file in files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(BUNDLED / file, folder / file)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    print(f"Copied {len(files)} files. Next: accelerate launch {folder / 'recipes' / 'fin_grpo.yaml'}")

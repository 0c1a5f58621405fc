"""The base of every section of a recipe."""

from typing import Any

from pydantic import BaseModel, ConfigDict

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


class Settings(BaseModel):
    """Plain, immutable data in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    def __getstate__(self) -> dict[str, Any]:
        """The fields alone. A plug-in that was loaded from a file cannot be unpickled in another process."""
        return super().__getstate__() | {"__dict__": {name: getattr(self, name) for name in type(self).model_fields}}

"""Adapters for published PRMs. They are tested on tiny random models, and have not run on the real weights."""

from rlprm.scorers.public.adapter import PublicPRM, PublicSettings

__all__ = ["PublicPRM", "PublicSettings"]

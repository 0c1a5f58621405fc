"""Paragraphs and tables, recovered from where words stand on a page."""

from rlprm.files.pages.blocks import Block, blocks_of
from rlprm.files.pages.lines import Box, typed_words
from rlprm.files.pages.pdf import read_pdf_words

__all__ = ["Block", "Box", "blocks_of", "read_pdf_words", "typed_words"]

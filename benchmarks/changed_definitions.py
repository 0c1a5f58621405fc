"""fin_search's evaluation set and knowledge base, with the names of its eight metrics swapped in pairs.

The "quick ratio" is then what the cash ratio was. Nothing is retrained, so the policy still knows the old meanings.
"""

import argparse
import json
import re
from dataclasses import asdict
from pathlib import Path

from rlprm.files.text import BUNDLED
from rlprm.knowledge.base import load_knowledge
from rlprm.pipeline.loading import load_recipe

PAIRS = [
    ("quick ratio", "cash ratio"),
    ("working capital turnover", "equity multiplier"),
    ("net debt", "operating income"),
    ("earnings per share", "free cash flow per share"),
]
NAMES = dict(PAIRS) | {second: first for first, second in PAIRS}


def swapped(text):
    def other(match):
        name = NAMES[match[0].lower()]
        return name.capitalize() if match[0][0].isupper() else name

    return re.sub(rf"\b(?:{'|'.join(NAMES)})\b", other, text, flags=re.IGNORECASE)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        "problems": [
            {"question": swapped(each.query.question), "context": each.query.context, "answer": each.reference.answer}
            for each in load_recipe("fin_search", {}).problems("eval")
        ],
        "knowledge": [
            asdict(each) | {"text": swapped(each.text)}
            for each in load_knowledge(BUNDLED / "data" / "finance" / "knowledge.jsonl")
        ],
    }
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()

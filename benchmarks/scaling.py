"""How reading grows with the data: `python benchmarks/scaling.py`. Each figure comes from a process of its own."""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from random import Random
from time import process_time

SIZES = (10_000, 100_000)
FILES = ("questions.csv", "questions.xlsx", "questions.jsonl", "questions.parquet", "passages.jsonl", "passages.md")


def write(file: Path, size: int) -> None:
    import pandas

    rng = Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=7)) for _ in range(30_000)]
    texts = [" ".join(rng.choices(words, k=40)) + "." for _ in range(size)]
    if file.suffix == ".md":
        file.write_text("\n\n".join(texts))
        return
    answers = [f"{rng.uniform(0, 1e6):,.2f}" for _ in texts]
    table = pandas.DataFrame({"text": texts} if file.stem == "passages" else {"question": texts, "answer": answers})
    if file.suffix == ".jsonl":
        table.to_json(file, orient="records", lines=True)
    else:
        {".csv": table.to_csv, ".xlsx": table.to_excel, ".parquet": table.to_parquet}[file.suffix](file, index=False)


def measure(file: Path) -> None:
    """Problems are read and checked, without a tokenizer; passages are read, indexed and searched 100 times."""
    import openpyxl  # noqa: F401  (imports are not counted)
    import pyarrow.parquet  # noqa: F401

    from rlprm.knowledge.base import load_knowledge
    from rlprm.knowledge.retrieval import Index
    from rlprm.pipeline.data_check import inspect_set
    from rlprm.tasks.readers import read_problems

    start, before = process_time(), peak_megabytes()
    if file.stem == "questions":
        inspect_set(read_problems(file), lambda texts: list(map(len, texts)))
    else:
        index = Index(load_knowledge(file))
        assert all(index.search(passage.text, 1) == [passage] for passage in index.passages[:100])
    print(json.dumps([process_time() - start, peak_megabytes() - before]))


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    for name in FILES:
        figures = []
        for size in SIZES:
            with tempfile.TemporaryDirectory() as folder:
                command = [sys.executable, __file__, str(Path(folder, name))]
                subprocess.run([*command, str(size)], check=True)  # a child starts with its parent's peak
                figures.append(json.loads(subprocess.check_output(command, env=os.environ | {"RLPRM_CACHE": folder})))
        (seconds, memory), (more_seconds, more_memory) = figures
        print(f"| {name} | {seconds:.1f} | {more_seconds:.1f} | {memory:.0f} | {more_memory:.0f} |", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [file, size]:
            write(Path(file), int(size))
        case [file]:
            measure(Path(file))
        case _:
            main()

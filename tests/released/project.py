"""The folder in which earlier releases wrote their files, and in which today's code opens them."""

import logging
import subprocess
from contextlib import redirect_stderr
from pathlib import Path
from unittest.mock import Mock

ARCHIVE = Path(__file__).with_name("stored.tar.xz")
MANUAL = Path(__file__).with_name("examples.txt")
FOLDER = Path("/tmp/rlprm-released")
"""Labels and searches are stamped with their models' paths and times, so they resume only where they were written."""
FILE_TIME = 1_700_000_000

LABELLING = {
    "planted": "finance --method corruptions --problems 40 --samples 2 --data.train.size 40",
    "sampled": "base.yaml --method monte_carlo --problems 4 --samples 32 --monte_carlo.completions 1",
    "tools": "trees_run.yaml --method outcome --problems 1 --samples 2",
    "warm": "warm.yaml --method outcome --problems 4 --samples 32",
    "judged": "base.yaml --method judge --problems 2 --samples 1 --judge.model policy --judge.max_tokens 2"
    " --knowledge facts.jsonl",
}
"""The arguments of `rlprm prm label`, for each file of labels."""


def traces():
    from rlprm import Query, Trace

    report = "Item | 2023\nCash | 3\nDebt | 5"
    return [
        Trace(Query("What is 1 + 2?"), ("Sum = 1 + 2 = 3", "Answer: 3")),
        Trace(Query("What is the net debt?", report), ("Net debt = 5 - 3 = 4", "Answer: 4")),
        Trace(Query("Which is a sum?", options={"A": "1 + 2", "B": "1 - 2"}), ("A sum adds.", "Answer: A")),
    ]


def popen_in_process(launches, popen=subprocess.Popen):
    """Stands in for `subprocess.Popen`, so that an ablation's runs need not import torch. Lists their arguments."""
    from rlprm.cli import main

    class Popen(popen):
        def __new__(cls, command, *arguments, **options):
            if list(command[1:3]) != ["-m", "rlprm"]:
                return super().__new__(cls)
            launches.append(command[3:])
            logger, status = logging.getLogger("rlprm"), 0
            handlers = logger.handlers
            with Path(options["stderr"].name).open("a") as log, redirect_stderr(log):
                try:
                    main(command[3:])
                except SystemExit as stop:
                    status = stop.code
            logger.handlers = handlers  # the run's own wrote to its log, which is closed
            return Mock(wait=lambda: status)

    return Popen

"""All that `rlprm ablate` does, in order: the audit, which also makes the PRMs; the runs; the report."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress

from filelock import FileLock, Timeout

from rlprm.config.trainer import trackers
from rlprm.errors import RunError
from rlprm.experiments.ablation.analysis import Analysis
from rlprm.experiments.ablation.design import Design
from rlprm.experiments.ablation.pilot import pilot_of, projection
from rlprm.experiments.ablation.processes import Launcher
from rlprm.experiments.ablation.runner import Runner, last_error, set_aside
from rlprm.experiments.ablation.study import Study
from rlprm.experiments.audit import findings
from rlprm.experiments.report.ablation import ablation_report
from rlprm.experiments.report.document import Document, as_text, write_report
from rlprm.runs.atomic import write_text
from rlprm.runs.folder import RunFolder
from rlprm.runs.tracking import log_table, start_wandb

logger = logging.getLogger(__name__)

_AUDITED = "design.json"


def conduct(study: Study, launcher: Launcher, arms: Sequence[str] = ()) -> str:
    """Returns the finding, for the terminal."""
    runs = study.runs(arms)
    study.open()
    if needs_audit(study, arms):
        _audit(study, launcher)
    Runner(study.design, study.folder, study.ledger, launcher).run_all(runs)
    with FileLock(study.folder / ".report.lock"):
        analysis = Analysis.of(study.ledger)
        document = ablation_report(study.ledger)
        page = write_report(document, study.folder / "report")
        if len(analysis.rows) == study.outline.run_count:
            _to_wandb(study, document)
    text = f"{as_text(document)}\nReport: {page}"
    if failed := [row for row in analysis.failed if not arms or row.arm in arms]:
        raise RunError(f"{len(failed)} run(s) failed; the same command tries them again.\n{text}")
    return text


def conduct_pilot(study: Study, launcher: Launcher, arms: Sequence[str] = ()) -> str:
    pilot = pilot_of(study)
    runs = pilot.runs(arms)
    pilot.open()
    Runner(pilot.design, pilot.folder, pilot.ledger, launcher).run_all(runs)
    return projection(study, pilot)


def needs_audit(study: Study, arms: Sequence[str] = ()) -> bool:
    """Not when only some arms are asked for, nor when this very design has had one."""
    if arms or study.design.base.get("audit") is None:
        return False
    stamp = study.ledger.audit / _AUDITED
    return not stamp.exists() or stamp.read_text(encoding="utf-8") != _audit_stamp(study.design)


def _audit_stamp(design: Design) -> str:
    return json.dumps([design.base["audit"], *map(design.digest, design.arms)], sort_keys=True)


def _audit(study: Study, launcher: Launcher) -> None:
    """One worker makes it, while any others go on to runs. If it fails, the study goes on without it."""
    folder, design = study.ledger.audit.resolve(), study.design
    with suppress(Timeout), FileLock(study.folder / ".audit.lock", timeout=0), launcher.forwarding_signals():
        if not needs_audit(study):  # another worker has just made it
            return
        set_aside(folder)
        flags = [f"--{key}={json.dumps(value)}" for key, value in (design.flags | {"output_dir": str(folder)}).items()]
        logger.info("The audit starts; its log is %s", log := study.folder / "audit.log")
        if launcher.run(["audit", design.source, *flags], launcher.slots[0], log, launched=False):
            logger.warning("The audit did not finish: %s", last_error(log))
        elif (folder / findings.FILE).exists():
            write_text(folder / _AUDITED, _audit_stamp(design))


def _to_wandb(study: Study, document: Document) -> None:
    recipe = study.jobs[study.design.baseline].recipe
    if "wandb" in trackers(recipe):
        settings = recipe.wandb.model_copy(update={"group": recipe.wandb.group or study.design.name})
        with start_wandb(RunFolder(study.folder), settings, "summary", study.outline.model_dump()) as run:
            for table in document.tables:
                log_table(run, table.name, *table.flat())

"""Reports on runs, audits and ablations. Each is built as a `Document`, and written in every format from that."""

from pathlib import Path

from rlprm.errors import UserError
from rlprm.experiments.ablation.results import RESULTS, ResultsFile
from rlprm.experiments.findings import AUDIT
from rlprm.experiments.report.ablation import ablation_report
from rlprm.experiments.report.audit import audit_report
from rlprm.experiments.report.document import Document
from rlprm.experiments.report.run import run_report
from rlprm.runs.folder import METRICS, RunFolder


def report_on(path: Path) -> Document:
    if not path.exists():
        raise UserError(f"{path}: no such file or folder. Check the path, which is relative to {Path.cwd()}.")
    if path.is_file() and path.suffix == ".csv":
        return ablation_report(ResultsFile(path))
    if ResultsFile(path / RESULTS).outline_path.exists():
        return ablation_report(ResultsFile(path / RESULTS))
    if (path / AUDIT).exists():
        return audit_report(path)
    if (path / METRICS).exists():
        return run_report(RunFolder(path.resolve()))
    raise UserError(f"{path} holds nothing to report on. Name the folder of a run or an audit, or an ablation's CSV.")

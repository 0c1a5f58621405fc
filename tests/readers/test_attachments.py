import re
from pathlib import Path

import pytest
from reports import statement, write_pdf

from rlprm import UserError, read_problems
from rlprm.config.data import DataSettings, load_datasets
from rlprm.knowledge import report_files
from rlprm.knowledge.contexts import FILE_CHARS
from rlprm.tasks.readers import sources
from rlprm.tasks.readers.attachments import ContextSource

FILLER = "".join(f"Plant {number} was painted in the spring.\n\n" for number in range(200))
KILN = "Item | 2023\nNet sales | 80"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The sheet is to be in work/, and the working folder is its parent."""
    monkeypatch.chdir(tmp_path)
    files = {"work/reports/2023/Kiln Co.txt": FILLER + KILN, "work/reports/ferry.md": "Fares came to 35."}
    files |= {"work/reports/twin.txt": "One.", "work/old/twin.txt": "Two.", "work/.private/key.txt": "Secret."}
    files |= {"outside/secret.txt": "Secret.", "work/test.csv": "Question,Answer\nq,1"}
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    Path("work/link.txt").symlink_to(tmp_path / "outside/secret.txt")


def sheet(*names, heading="Document"):
    rows = (f"What were net sales in 2023? ({number}),80,{name}" for number, name in enumerate(names))
    Path("work/q.csv").write_text("\n".join([f"Question,Answer,{heading}", *rows]))
    return "work/q.csv"


@pytest.mark.parametrize("heading", ["Document", "Context", "Report", "Source file", "File name", "doc_name"])
def test_a_row_gets_the_relevant_parts_of_the_file_that_it_names(heading):
    names = ["reports/2023/Kiln Co.txt", r".\reports\2023\Kiln Co.txt", "kiln\u00a0co.TXT", "Kiln Co", "2023/Kiln Co"]
    for problem in read_problems(sheet(*names, heading=heading)):
        assert problem.query.context.endswith(KILN) and len(problem.query.context) <= FILE_CHARS < len(FILLER)


@pytest.mark.parametrize("heading", ["Document", "Context"])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("fery.md", "no file 'fery.md'.*Did you mean 'ferry.md'"),
        ("fery", "no file 'fery'"),
        ("twin", "any of 2 files: old/twin.txt, reports/twin.txt"),
        ("../outside/secret.txt", "outside"),
        ("{}/outside/secret.txt", "outside"),
        ("link", "outside"),
        (".private/key.txt", "hidden"),
        ("q.csv", "with their answers"),
        ("test.csv", "with their answers"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_with_its_row(tmp_path, heading, name, message):
    with pytest.raises(UserError, match=f"q.csv, line 3: .*{message}"):
        read_problems(sheet("ferry", name.format(tmp_path), heading=heading))


def test_a_scan_is_refused():
    write_pdf("work/scan.pdf", [])
    with pytest.raises(UserError, match=r"line 2: .*scan.pdf: it holds no text, so it may be a scan"):
        read_problems(sheet("scan.pdf"))


def test_a_named_folder_is_searched_instead():
    assert read_problems(sheet("twin"), documents="old")[0].query.context == "Two."
    data = load_datasets(DataSettings(train=sheet("secret"), documents="outside"))
    assert data.train[0].query.context == "Secret."
    with pytest.raises(UserError, match="line 2: there is no file 'case-7'"):
        read_problems(sheet("case-7"), documents="old")
    with pytest.raises(UserError, match="no such folder"):
        read_problems(sheet("twin"), documents="older")


def test_a_dataset_from_the_hub_reads_only_from_a_named_folder(monkeypatch):
    record = sources.Record({"question": "q", "answer": "1", "context": "outside/secret.txt"}, "row 1")
    monkeypatch.setattr(sources, "read_dataset", lambda *_: [record])
    with pytest.raises(UserError, match=r"row 1: .* hub"):
        read_problems("someone/questions")
    assert read_problems("someone/questions", documents="outside")[0].query.context == "Secret."


def test_ids_and_short_texts_are_not_taken_for_files(caplog):
    own = read_problems(
        sheet("ferry.md,Own text.", "gone.pdf,The terms are set out in: ferry.md", heading="Document,Context")
    )
    assert [problem.query.context for problem in own] == ["Own text.", "The terms are set out in: ferry.md"]
    assert not read_problems(sheet("test.csv", "https://example.org/a.pdf", heading="Source"))[0].query.context
    assert not read_problems(sheet("gone.pdf"), columns={"document": None})[0].query.context
    assert not caplog.text
    assert read_problems(sheet("case-7"))[0].query.document == "case-7" and "with no report" in caplog.text


def test_a_file_is_read_once_and_stays_in_one_split(monkeypatch):
    read, reader = [], report_files.read_text
    monkeypatch.setattr(report_files, "read_text", lambda file: read.append(file) or reader(file))
    file = sheet("Kiln Co", "ferry", "kiln co.txt", "ferry.md", "2023/Kiln Co")
    data = load_datasets(DataSettings(train=file, validation=0.1, eval=file, max_context_chars=30))
    assert len(read) == len(set(read)) == 2
    assert {problem.query.context for problem in data.all} == {KILN, "Fares came to 35."}
    assert {problem.file for problem in data.train}.isdisjoint(problem.file for problem in data.validation)


def test_questions_on_a_single_file_are_held_out_one_by_one():
    data = load_datasets(DataSettings(train=sheet(*["ferry"] * 10), validation=0.2))
    assert (len(data.train), len(data.validation)) == (8, 2)


def test_check_lists_the_files_and_a_converted_sheet_needs_them_no_more(rlprm, policy_folder):
    file = sheet("secret", "", heading="Report")
    printed = rlprm("data", "check", file, "--documents", "outside", "--model", policy_folder).out
    assert "in 1 prompts: 1 (secret.txt)" in printed and "with no report: 1 (q-2)" in printed
    Path("q.jsonl").write_text(rlprm("data", "convert", file, "--documents", "outside").out)
    assert read_problems("q.jsonl") == read_problems(file, documents="outside")


def test_questions_and_answers_beside_pdfs_train(rlprm, policy_folder):
    rows = ["Question,Answer,Document"]
    for name, sales in [("kiln", 12480), ("ferry co", 13315)]:
        write_pdf(f"work/reports/{name}.pdf", statement(name, f"{sales:,}"))
        rows += [f"What was the change in net sales from 2022 to 2023?,{sales - 11020},{name}"]
    Path("work/q.csv").write_text("\n".join(rows))
    trainer = {"max_steps": 1, "num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 8}
    flags = [f"--trainer.{key}={value}" for key, value in (trainer | {"bf16": False, "report_to": "none"}).items()]
    command = ["train", "report_grpo", "--model", policy_folder, "--data.train", "work/q.csv", *flags]
    shown = rlprm(*command, "--dry-run").out
    assert re.search(r"# \| .*Net sales \(thousands\): 2023 = (12480|13315); 2022 = 11020", shown)
    rlprm(*command, "--output_dir", "out")
    assert Path("out/rollouts.jsonl").read_text() and Path("out/final").is_dir()


def test_the_context_option_takes_text_a_file_or_a_folder():
    asked = "What were Kiln's net sales in 2023?"
    for text in ("", KILN, "~5% of sales", "12/31", "x" * 5000):
        assert ContextSource.read(text).query(asked).context == text
    assert ContextSource.read("work/reports/2023/Kiln Co.txt").query(asked, max_chars=30).context == KILN
    folder = ContextSource.read("work/reports")
    assert folder.query(asked, max_chars=30).context == f"From 2023/Kiln Co.txt:\n{KILN}"
    assert folder.query("What did fares come to?").context == "From ferry.md:\nFares came to 35."
    for path in ("Annual Report 2023.pdf", "work/reprots", "reprots/", "./reprots", "table.json"):
        with pytest.raises(UserError, match="there is no file"):
            ContextSource.read(path)

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlprm.errors import UserError
from rlprm.tasks.readers import problem_from_row, problem_to_row
from rlprm.types import Problem, Query, Reference


def test_synonyms_are_found_in_any_case_and_other_columns_are_kept():
    row = {"Prompt ": " Which? ", "Choices": ["x", 2], "Final Answer": "B", "Topic": "law", "context": None}
    assert problem_from_row(row, "row 1") == Problem(
        "row 1", Query("Which?", options={"A": "x", "B": "2"}), Reference("B"), {"Topic": "law"}
    )


def test_a_name_wins_over_its_synonym():
    problem = problem_from_row({"problem": "q", "solution": "long", "answer": 0}, "row 1")
    assert (problem.reference.answer, problem.columns) == ("0", {"solution": "long"})


def test_a_conversation_may_end_with_a_begun_reply():
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "Answer: "}]
    problem = problem_from_row({"prompt": chat, "answer": 1}, "row 1")
    assert (problem.query, problem.columns) == (Query("q"), {"prompt": chat})


def test_one_user_message_is_a_question():
    assert problem_from_row({"prompt": [{"role": "user", "content": "q"}], "answer": 1}, "row 1").query == Query("q")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "q", "answer": "a"}, r"the question is missing.*this row has: text, answer"),
        ({"question": "q", "answer": " "}, "'answer' is missing or empty"),
        ({"question": "q", "answer": float("nan")}, "'answer' is missing or empty"),
        ({"question": "q", "answer": {"value": 1}}, "'answer' is .*Write it as text or a number"),
        ({"question": "q", "answer": {"target": []}}, "'answer' is missing or empty"),
        ({"instruction": "q", "input": "more", "answer": "a"}, "both 'instruction' and 'input' could be the question"),
        ({"question": "q", "options": ["x", "y"], "answer": 1}, "the answer 1 could count the options from 0"),
        ({"question": "q", "answer": "a", "steps": [1]}, "'steps' is .*a list of strings"),
        ({"prompt": [{"role": "user"}, {"role": "system"}], "answer": "a"}, ".*the last must be the user's"),
    ],
)
def test_a_bad_row_is_named_with_its_remedy(row, message):
    with pytest.raises(UserError, match=f"^row 4: {message}"):
        problem_from_row(row, "row 4")


def test_a_column_cannot_overwrite_the_answer():
    with pytest.raises(UserError, match="reserved name"):
        problem_to_row(Problem("p", Query("q"), Reference("a"), {"Answer": "b"}))


_TEXT = st.text(min_size=1, max_size=6).map(str.strip).filter(bool)
_TEXTS = st.lists(_TEXT, min_size=1, max_size=3).map(tuple)
_PROBLEMS = st.builds(
    Problem,
    _TEXT,
    st.builds(Query, _TEXT, st.just("") | _TEXT.map(" | {}".format), st.dictionaries(st.sampled_from("AB"), _TEXT)),
    st.builds(Reference, _TEXT | _TEXTS, st.just(()) | _TEXTS, st.dictionaries(_TEXT, st.integers(), max_size=2)),
    st.dictionaries(st.sampled_from(["document", "prompt", "solution", "passage"]), st.none() | _TEXT),
)


@given(_PROBLEMS)
def test_a_problem_reads_back_from_its_row(problem):
    assert problem_from_row(json.loads(json.dumps(problem_to_row(problem))), "row 1") == problem

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import byte_tokenizer, scripted_backend

import rlprm
from rlprm.rollout.backend import Sampling
from rlprm.rollout.chains import Chains
from rlprm.rollout.prompts import Prompter
from rlprm.rollout.steps import cut_steps
from rlprm.tasks.answers import CheckerSettings
from rlprm.tools.gold import find_solution, in_one_expression, join_operations
from rlprm.trainers.supervised.warm_start import WarmStartSettings, demonstration, worked_problems
from rlprm.types import Problem, Query, Reference

CHECKER = CheckerSettings(optional_scale=True)


def problem(answer, *steps, context="Sales: 2023 = 640; 2022 = 510; 2021 = 475"):
    return Problem("p", Query("How much?", context), Reference(answer, steps))


def equation_chains(tools=(rlprm.calculator,)):
    prompter = Prompter(byte_tokenizer(), "Solve.", None, tools, rlprm.ToolSettings(format="equations"))
    return Chains(prompter, Sampling(200, (prompter.end_token,)), rlprm.StepSettings(), 1)


def play(*turns):
    chains = equation_chains()
    return chains.sample(scripted_backend(chains.prompter.tokenizer, turns), [problem("1")], [(0,)])[0].rollouts[0]


def test_the_calculator_finishes_an_equation_and_its_result_is_not_the_policys():
    rollout = play("Gain = new - old = 640 - 500 = 999", "Rate: 140 / 0 =", "Answer: 140<|end|>")
    assert rollout.step_texts == (
        "Gain = new - old = 640 - 500 = 140",
        "Rate: 140 / 0 = error: division by zero",
        "Answer: 140",
    )
    observed = [token for token, own in zip(rollout.ids, rollout.policy_mask, strict=True) if not own]
    assert byte_tokenizer().decode(observed) == " 140\n error: division by zero\n"
    assert byte_tokenizer().decode([rollout.ids[n] for n in rollout.calls[0].tokens]) == "640 - 500 ="


@pytest.mark.parametrize("line", ["x + 2 + 3 = 9", "2019 = 640", "2 x 3 + 4 = 10", "Sales 2019 - 2018 = 5", "3 >= 2"])
def test_part_of_a_line_is_never_worked_out(line):
    assert not play(f"{line}\nAnswer: 1<|end|>").calls


def test_a_demonstration_is_what_a_policy_that_wrote_its_equations_would_leave():
    chains = equation_chains()
    worked = problem("9", "Sum = a + b = 1 + 2 = 3", "3 * 3 = 9")
    shown = cut_steps(demonstration(chains.prompter, worked, chains.steps), byte_tokenizer(), chains.steps)
    played = play("Sum = a + b = 1 + 2 =", "3 * 3 =", "Answer: 9<|end|>")
    assert (played.ids, played.policy_mask) == (shown.ids, shown.policy_mask)


def test_equations_are_for_the_calculator_alone():
    with pytest.raises(rlprm.UserError, match="only tool"):
        equation_chains([rlprm.calculator, rlprm.Search()])


@given(st.lists(st.tuples(st.sampled_from("+-*"), st.integers(-9, 9), st.booleans()), min_size=1, max_size=5))
def test_joined_operations_come_to_the_last_result(operations):
    steps, value = [], 17
    for symbol, number, is_first in operations:
        calculation = f"{number} {symbol} {value}" if is_first else f"{value} {symbol} {number}"
        value = rlprm.calculator(calculation)
        steps.append(f"{calculation} = {value}")
    joined = join_operations(steps)
    assert rlprm.calculator(joined) == value and sum(joined.count(f" {s} ") for s in "+-*") == len(steps)


def test_the_answer_copies_the_result_with_only_the_unit_that_the_checker_needs():
    growth = problem("25.49%", "640 - 510 = 130", "130 / 510 = 0.2549", "0.2549 * 100 = 25.49")
    expected = ("(640 - 510) / 510 * 100 = 25.4902", "Answer: 25.4902%")
    assert in_one_expression(growth, CHECKER).reference.solution == expected
    gain = problem("130 million", "640 - 510 = 130")
    assert in_one_expression(gain, CHECKER).reference.answer == "130"
    assert in_one_expression(gain, CheckerSettings()).reference.answer == "130 million"
    unusual = problem("25.49%", "640 / 510 = 1.2549", "1.2549 - 1 = 0.2549", "0.2549 * 100 = 25.49")
    assert in_one_expression(unusual, CHECKER).reference.solution == expected
    worded = problem("130", "Gain = 640 - 510 = 130")
    assert in_one_expression(worded, CHECKER) == worded


@pytest.mark.parametrize(
    ("answer", "step"),
    [
        ("25.5%", "(640 - 510) / 510 * 100 = 25.4902"),
        ("$541.67", "(640 + 510 + 475) / 3 = 541.66667"),
        ("510", "The report gives 510."),
        ("77", None),
        ("wool", None),
    ],
)
def test_a_solution_is_found_from_the_answer(answer, step):
    found = find_solution(problem(answer), CHECKER)
    assert (found and found.reference.steps[0]) == step


def test_no_solution_is_taken_if_two_give_the_answer():
    assert find_solution(problem("20", context="Sales: 2023 = 50; 2022 = 30; 2021 = 10"), CHECKER) is None


def test_solutions_are_sought_only_while_the_warm_start_lacks_examples():
    problems = [problem("35"), problem("130", "640 - 510 = 130"), problem("77")]

    def answers(examples):
        settings = WarmStartSettings(examples=examples, one_expression=True)
        return sorted(each.reference.answer for each in worked_problems(problems, settings, CHECKER, 0))

    assert (answers(1), answers(5)) == (["130"], ["130", "35"])

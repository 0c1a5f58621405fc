import copy

import pytest
import torch
from fixed import ROWS, FixedTrainer, config, share_of_forties
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from tiny import byte_tokenizer, causal_model, problem, scripted_backend
from transformers import AutoModelForCausalLM, TrainerCallback

import rlprm
from rlprm.rewards.base import Phase

TOKENIZER = byte_tokenizer()
SCRIPTS = [
    ["good <calculator>1+2</calculator>", "\npoor\nAnswer: 3<|end|>"],
    ["poor\nAnswer: 44<|end|>"],
]


class FixedPPO(FixedTrainer, rlprm.PPOTrainer):
    pass


class GoodSteps(rlprm.StepReward):
    def score(self, groups):
        return [[float("poor" not in step) for step in r.step_texts] for group in groups for r in group.rollouts]


class NamedGradients(TrainerCallback):
    def __init__(self):
        self.updates = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.updates.append({name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None})


def ppo_config(folder, **settings):
    return config(folder, rlprm.PPOConfig, **settings)


def series(trainer, name):
    return [row[name] for row in trainer.state.log_history if name in row]


def by_the_book(policy, critic, reference, old, rollouts, prompt, args):
    """PPO's loss, a rollout and a token at a time. `old` is the policy and critic that sampled."""

    def read(model, critic, rollout):
        ids = torch.tensor([[*prompt, *rollout.ids]])
        output = model(ids, output_hidden_states=True)
        own = torch.tensor(rollout.policy_mask)
        logprobs = output.logits[0, len(prompt) - 1 : -1].log_softmax(-1)[range(len(own)), rollout.ids]
        hidden = output.hidden_states[-1] if critic.body is None else critic.body(ids).last_hidden_state
        return logprobs[own], critic.head(hidden)[0, len(prompt) - 1 : -1, 0][own]

    rows = []
    for rollout, outcome, poor_step_ends in zip(
        rollouts, [3, 0], ["good <calculator>1+2</calculator>\npoor\n", "poor\n"], strict=True
    ):
        with torch.no_grad():
            old_logprobs, old_values = read(*old, rollout)
            rewards = -args.beta * (old_logprobs - read(reference, critic, rollout)[0])
        rewards[len(poor_step_ends) - 1] -= 0.5
        rewards[-1] += outcome
        deltas = rewards + args.gamma * torch.cat([old_values[1:], torch.zeros(1)]) - old_values
        decay = (args.gamma * args.lam) ** torch.arange(len(deltas))
        advantages = torch.stack([(deltas[t:] * decay[: len(deltas) - t]).sum() for t in range(len(deltas))])
        rows.append((*read(policy, critic, rollout), old_logprobs, old_values, advantages))
    logprobs, values, old_logprobs, old_values, advantages = map(torch.cat, zip(*rows, strict=True))
    returns, ratio = advantages + old_values, (logprobs - old_logprobs).exp()
    advantages = (advantages - advantages.mean()) / advantages.std(correction=0)
    policy_loss = -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
    clipped = values.clamp(old_values - args.cliprange_value, old_values + args.cliprange_value)
    assert old[0] is policy or (clipped != values).any()
    value_loss = 0.5 * torch.max((values - returns) ** 2, (clipped - returns) ** 2).mean()
    return policy_loss + args.vf_coef * value_loss, value_loss, 1 - (returns - old_values).var() / returns.var()


@pytest.mark.parametrize("separate", [False, True], ids=["head", "model"])
@pytest.mark.parametrize("share_prefixes", [True, False], ids=["packed", "plain"])
def test_two_epochs_with_tools_steps_and_kl_match_the_textbook(policy_folder, tmp_path, separate, share_prefixes):
    settings = {"num_generations": 2, "per_device_train_batch_size": 1, "max_completion_length": 60, "beta": 0.1}
    settings |= {"num_iterations": 2, "gamma": 0.9, "lam": 0.8, "vf_coef": 0.5, "cliprange_value": 1e-4}
    critic_model = policy_folder if separate else None
    args = ppo_config(
        tmp_path, **settings, reward_weights=[3, 0.5], critic_model=critic_model, critic_learning_rate=0.002
    )
    gradients, backend = NamedGradients(), scripted_backend(TOKENIZER, *SCRIPTS)
    options = {"tools": [rlprm.calculator], "share_prefixes": share_prefixes, "callbacks": [gradients]}
    trainer = rlprm.PPOTrainer(policy_folder, [rlprm.OutcomeReward(), GoodSteps()], args, [problem()], **options)
    (group,) = trainer.chains.sample(backend, [problem()], [(0,)])
    trainer.collectors[0].phase = Phase([problem()], type("Given", (), {"sample": lambda *_: [group]})())
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in trainer.model.parameters():
            weight += 0.02 * torch.randn_like(weight)

    policy, reference = (AutoModelForCausalLM.from_pretrained(policy_folder) for _ in range(2))
    policy.critic = copy.deepcopy(trainer.critic)
    policy.load_state_dict(trainer.model.state_dict())
    trainer.train()

    old = policy, policy.critic
    for epoch, found in enumerate(gradients.updates):
        loss, value_loss, explained = by_the_book(
            policy, policy.critic, reference, old, group.rollouts, group.prompt_ids, args
        )
        policy.zero_grad()
        loss.backward()
        old = (frozen := copy.deepcopy(policy)), frozen.critic
        assert found.keys() == dict(policy.named_parameters()).keys()
        for name, weight in policy.named_parameters():
            assert (found[name] - weight.grad).norm() <= 1e-3 * weight.grad.norm(), name
            weight.data -= (0.002 if name.startswith("critic") else 0.05) * (1 - epoch / 2) * weight.grad
        assert series(trainer, "value/loss")[epoch] == pytest.approx(value_loss.item(), rel=1e-3)
    assert series(trainer, "value/explained_variance") == [pytest.approx(explained.item(), abs=1e-3)]
    assert len(gradients.updates) == 2 and len(series(trainer, "kl")) == 1


@pytest.mark.parametrize(("weight", "trained"), [(1, len("poor\n")), (0.5, len("poor\nAnswer: 3") + 1)])
def test_a_failed_step_ends_the_episode_and_takes_the_outcome(policy_folder, tmp_path, weight, trained):
    settings = {"num_generations": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 1, "lam": 1}
    settings |= {"max_completion_length": 60, "whiten_advantages": False}
    args = ppo_config(tmp_path, **settings, reward_weights=[3, weight])
    trainer = rlprm.PPOTrainer(policy_folder, [rlprm.OutcomeReward(), GoodSteps()], args, [problem()])
    groups = trainer.chains.sample(scripted_backend(TOKENIZER, *[["poor\nAnswer: 3<|end|>"]] * 2), [problem()], [(0,)])
    trainer.collectors[0].phase = Phase([problem()], type("Given", (), {"sample": lambda *_: groups})())
    (batch,) = trainer._generate_and_score_completions(0)
    assert batch["completion_mask"][0].sum() == trained
    assert batch["advantages"][0, :5].tolist() == [3 - weight] * 5 and not batch["advantages"][0, trained:].any()


def test_reward_rises_with_one_sample_a_prompt_and_the_critic_learns(policy_folder, tmp_path):
    def digits(completions, **_):
        return [sum(map(str.isdigit, text)) / 12 for text in completions]

    settings = {"num_generations": 1, "per_device_train_batch_size": 16, "optim": "adamw_torch", "learning_rate": 0.02}
    args = ppo_config(tmp_path, max_steps=40, critic_learning_rate=0.005, **settings)
    trainer = rlprm.PPOTrainer(policy_folder, digits, args, [{"prompt": "Count: "}] * 8)
    trainer.train()
    rewards, values = series(trainer, "rewards/digits/mean"), series(trainer, "value/mean")
    assert rewards[0] < 0.1 and rewards[-1] > 0.5
    assert values[0] == 0 and values[-1] == pytest.approx(rewards[-1], abs=0.2)


def test_an_unknown_outcome_is_left_out_and_not_taken_as_wrong(policy_folder, tmp_path):
    def flaky(completions, **_):
        return [None, *[1.0] * (len(completions) - 1)]

    batch, _ = FixedPPO(policy_folder, flaky, ppo_config(tmp_path), ROWS)._generate_and_score_completions(0)
    assert batch["completion_mask"].any(1).tolist() == [False, True, True, True]


@pytest.mark.parametrize("lora", [False, True])
def test_a_critic_of_its_own_is_saved_apart_and_resumed(policy_folder, tmp_path, lora):
    def run(name, checkpoint=None):
        args = ppo_config(tmp_path / name, max_steps=4, save_strategy="steps", save_steps=2, critic_model=policy_folder)
        adapter = LoraConfig(target_modules="all-linear") if lora else None
        torch.manual_seed(0)
        FixedPPO(policy_folder, share_of_forties, args, ROWS, peft_config=adapter).train(checkpoint)
        return {file.name: load_file(file) for file in (tmp_path / name / "checkpoint-4").glob("*.safetensors")}

    whole = run("whole")
    torch.testing.assert_close(run("resumed", str(tmp_path / "whole" / "checkpoint-2")), whole, atol=0, rtol=0)
    critic = whole.pop("critic.safetensors")
    assert critic["head.weight"].any() and all(("lora" in name) == lora for name in critic if "head" not in name)
    (policy,) = whole.values()
    assert not any("critic" in name for name in policy)

    save_file(critic, tmp_path / "whole" / "checkpoint-2" / "critic.safetensors", {"rlprm_format": "2"})
    with pytest.raises(rlprm.UserError, match="Upgrade rlprm"):
        run("newer", str(tmp_path / "whole" / "checkpoint-2"))


def test_what_ppo_cannot_do_is_refused(policy_folder, tmp_path):
    for settings in ({"gamma": 1.5}, {"vf_coef": 0}, {"scale_rewards": "none"}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            ppo_config(tmp_path, **settings)
    with pytest.raises(rlprm.UserError, match="takes a PPOConfig"):
        rlprm.PPOTrainer("no/such-model", share_of_forties, config(tmp_path), ROWS)

    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["extra"])
    for part in (tokenizer, causal_model()):
        part.save_pretrained(tmp_path / "other")
    with pytest.raises(rlprm.UserError, match="another tokenizer"):
        rlprm.PPOTrainer(
            policy_folder, share_of_forties, ppo_config(tmp_path, critic_model=str(tmp_path / "other")), ROWS
        )

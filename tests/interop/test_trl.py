"""TRL's own `GRPOTrainer` plays our environments. The model is real, and only its choice of tokens is scripted."""

import itertools
import json
import re

import pytest

import agentgym
from agentgym import ConfigError, InfrastructureError, ToolCall
from tests.support.paths import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:You are using 'environment_factory'")]

SHOP = str(ROOT / "envs/shop.py")
SUMS = [{"question": f"What is {number} + 1?", "answer": str(number + 1)} for number in range(4)]


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def written(action):
    """An action as a Qwen model writes it."""
    if isinstance(action, str):
        return f"{action}<|im_end|>"
    if isinstance(action, agentgym.Message):
        return f"{action.content}\n{written(list(action.tool_calls))}"
    calls = action if isinstance(action, list) else [action]
    objects = [json.dumps({"name": call.name, "arguments": call.arguments}) for call in calls]
    return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects) + "<|im_end|>"


def tiny_model():
    from tests.support import models

    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    return models.tiny("qwen3", max_position_embeddings=8192, **sizes)


def small_config(folder, episodes):
    return {
        "output_dir": str(folder),
        "max_steps": 2,
        "num_generations": episodes,
        "per_device_train_batch_size": episodes,
        "per_device_eval_batch_size": episodes,
        "max_completion_length": 3000,
        "shuffle_dataset": False,
        "learning_rate": 0.01,
        "logging_steps": 1,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


class Trl:
    """A trainer whose episodes of a task follow the scripts, one each, and then say "Bye"."""

    def __init__(self, arguments, scripts, folder, **config):
        import torch
        import trl

        from tests.support import models

        self.tokenizer = models.tokenizer("qwen3")
        self.batches = []
        model = tiny_model()

        def generate(input_ids, **_):
            replies = []
            if not self.waiting:
                self.waiting = [[*map(written, script)] for script in scripts]
                self.prompts = self.tokenizer.batch_decode(input_ids)
            for script in self.waiting:
                replies.append(script.pop(0) if script else written("Bye"))
            self.waiting = [
                script for script, reply in zip(self.waiting, replies, strict=True) if reply.count("}\n</tool_call>")
            ]
            assert len(replies) == len(input_ids)
            ids = [torch.tensor(self.tokenizer.encode(reply)) for reply in replies]
            return torch.cat([input_ids, torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)], dim=1)

        def recorded_reward(**batch):
            self.waiting = []
            rewards = ours(**batch)
            self.batches.append({**batch, "rewards": rewards})
            return rewards

        self.waiting = []
        model.generate = generate
        [ours] = arguments["reward_funcs"]
        self.trainer = trl.GRPOTrainer(
            model,
            args=trl.GRPOConfig(**small_config(folder, len(scripts)) | config),
            processing_class=self.tokenizer,
            **arguments | {"reward_funcs": [recorded_reward]},
        )

    def results(self, episode):
        """What the tools answered in an episode of the last batch."""
        return [entry["content"] for entry in self.batches[-1]["completions"][episode] if entry["role"] == "tool"]


@pytest.fixture
def play(tmp_path):
    """Trains for a step on the first task."""

    def run(env, scripts, config=None, **options):
        played = Trl(agentgym.for_trl(env, **options), scripts, tmp_path, max_steps=1, **config or {})
        played.trainer.train()
        return played

    return run


def our_episode(env, task, script, **options):
    actions = iter([*script, "Bye"])
    [tree] = agentgym.collect(env, lambda messages, tools: next(actions), tasks=[task], **options)
    return tree.episodes[0]


def solution(env, task="0"):
    [tree] = agentgym.collect(env, "oracle", tasks=[task])
    return [turn.action.messages[0].tool_calls[0] for turn in tree.episodes[0].turns]


def train_two_steps(env, scripts, folder):
    """Checks that the weights move, and that every reward is ours. Returns the first step's rewards."""
    played = Trl(agentgym.for_trl(env), scripts, folder)
    before = played.trainer.model.lm_head.weight.clone()
    played.trainer.train()
    assert played.trainer.state.global_step == 2
    assert not played.trainer.model.lm_head.weight.equal(before)
    assert [batch["task"][0] for batch in played.batches] == ["0", "1"]
    for batch, logged in zip(played.batches, played.trainer.state.log_history, strict=False):
        ours = [our_episode(env, batch["task"][0], script) for script in scripts]
        assert batch["rewards"] == pytest.approx([episode.reward for episode in ours])
        assert logged["reward"] == pytest.approx(sum(episode.reward for episode in ours) / len(ours), abs=1e-3)
        assert logged["success_rate"] == pytest.approx(sum(episode.success for episode in ours) / len(ours), abs=1e-3)
    return played.batches[0]["rewards"]


def test_lookup_trains_with_our_rewards(tmp_path):
    first, second, answer = solution("Lookup-v0")
    city = answer.arguments["city"]
    unknown = ToolCall("phone", {"name": "Ada"})
    cases = [
        (1.4, [first, second, answer]),
        (1.2, [first, city]),
        (0.0, [ToolCall("answer", {"city": "Oslo"}), first, answer]),  # calls after the end
        (0.2, [first, first, first, first, answer]),  # four turns are the limit
        (1.4, [[first, first, first, first, second], answer]),  # and calls made together are one turn
        (1.2, [ToolCall("lookup", {"person": 1}), first, answer]),
        (0.4, [unknown, unknown, first, second, answer]),  # an unknown tool costs a turn
    ]
    rewards = train_two_steps("Lookup-v0", [script for _, script in cases], tmp_path)
    assert rewards == pytest.approx([reward for reward, _ in cases])


def test_the_shop_trains_with_our_rewards_and_each_episode_has_its_own_basket(tmp_path):
    apples, pears, checkout = solution(SHOP)
    cases = [
        (1.2, [apples, pears, checkout]),
        (1.2, [[apples, pears], "That is all."]),
        (0.1, [[apples, checkout, pears]]),
        (0.2, [apples, pears, apples, checkout]),
    ]
    rewards = train_two_steps(SHOP, [script for _, script in cases], tmp_path)
    assert rewards == pytest.approx([reward for reward, _ in cases])


def test_the_manuals_scripts_train_a_model_that_samples_and_keep_held_out_tasks_apart(tmp_path, monkeypatch):
    import trl

    from tests.support import models

    monkeypatch.chdir(tmp_path)
    tiny_model().save_pretrained("tiny")
    models.tokenizer("qwen3").save_pretrained("tiny")
    config = trl.GRPOConfig(**small_config(tmp_path, episodes=2) | {"max_completion_length": 4})
    monkeypatch.setattr(trl, "GRPOConfig", lambda *_, **__: config)
    namespace = {}
    for script in re.findall(r"```python file=\S+\n(.*?)```", (ROOT / "docs/other-trainers.md").read_text(), re.S):
        exec(script.replace("Qwen/Qwen3-0.6B", "tiny"), namespace)
    trainer = namespace["trainer"]
    assert trainer.state.global_step == 2
    tasks = agentgym.make("Lookup-v0").tasks
    assert list(trainer.train_dataset["task"]) == [task.id for task in tasks.split("train")]
    assert list(trainer.eval_dataset["task"]) == [task.id for task in tasks.split("heldout")]
    assert trainer.evaluate(trainer.eval_dataset.select([0]))["eval_success_rate"] == 0


@pytest.mark.parametrize("env", ["Lookup-v0", SHOP], ids=["examples", "limits and a drawn prompt"])
def test_the_model_reads_the_prompt_that_our_trainer_would_show(env, play):
    from agentgym.chat.chat import Chat

    played = play(env, [[], []])
    ours = our_episode(env, "0", []).prompt
    played.tokenizer.chat_template = played.trainer.chat_template  # TRL trains Qwen3 with a template of its own
    expected = Chat(played.tokenizer).prompt(ours.messages, ours.tools).text
    assert [prompt.endswith(expected) for prompt in played.prompts] == [True, True]  # after padding
    assert agentgym.make(env).system_prompt in expected


def test_the_model_reads_our_results_and_errors_and_is_told_of_the_end(play):
    apples, pears, checkout = solution(SHOP)
    script = [ToolCall("add", {"fruit": "apple", "count": 10}), [apples, checkout, pears], pears]
    error, (basket, paid) = (turn.observation.messages for turn in our_episode(SHOP, "0", script).turns)
    assert play(SHOP, [script, []]).results(0) == [
        error[0].text,
        basket.text,
        paid.text,
        "This call was not run.\nThe episode is over.",
        "The episode is over.",
    ]


def test_a_call_that_cannot_be_parsed_is_not_graded_as_an_answer(play):
    apples, pears, _ = solution(SHOP)
    broken = '<tool_call>\n{"name": "checkout", \n</tool_call>'
    played = play(SHOP, [[[apples, pears], broken], [[apples, pears], "Done."]])
    assert played.batches[0]["rewards"] == pytest.approx([0.2, 1.2])


def test_the_last_call_counts_when_trl_stops_before_running_it(play):
    first, _, answer = solution("Lookup-v0")
    played = play("Lookup-v0", [[first, answer], [first, first]], {"max_tool_calling_iterations": 1})
    assert played.batches[0]["rewards"] == pytest.approx([1.2, 0.2])


class Counter(agentgym.ToolEnv):
    """Pays 1 for each call, and keeps a list of the environments that are open."""

    open = []  # noqa: RUF012

    def __init__(self, **options):
        super().__init__(data=SUMS, **options)
        self.open.append(self)

    def setup(self, task):
        self.count = 0

    @agentgym.tool
    def get_reward(self, fail: bool = False) -> int:
        """Count."""
        if fail:
            raise InfrastructureError("the database is away")
        self.count += 1
        return self.count

    def grade(self, answer):
        return self.count

    def close(self):
        self.open.remove(self)


COUNT = ToolCall("get_reward")
FAIL = ToolCall("get_reward", {"fail": True})


def test_an_episode_that_fails_is_left_out_and_every_environment_is_closed(play, caplog):
    played = play(Counter, [[COUNT, FAIL, COUNT], [ToolCall("other"), COUNT, COUNT], [COUNT]])
    assert played.batches[0]["rewards"] == [None, 2, 1]
    logged = played.trainer.state.log_history[0]
    assert (logged["reward"], logged["error_rate"]) == pytest.approx((1.5, 1 / 3), abs=1e-3)
    assert "1 of 3 episodes failed and are left out: the database is away" in caplog.text
    assert Counter.open == []


def test_training_stops_if_every_episode_fails(play):
    with pytest.raises(InfrastructureError, match=r"Every episode .* the database is away"):
        play(Counter, [[FAIL], [FAIL]])
    assert Counter.open == []


def test_an_environment_with_outside_state_is_never_played_twice(play):
    calls = []

    def send() -> str:
        """Send a letter."""
        calls.append("sent")
        return "Sent."

    def make():
        env = agentgym.ToolEnv([send], SUMS, heldout=0)
        env.forkable = False
        return env

    with pytest.warns(UserWarning, match="cannot be played twice"):
        played = play(make, [[ToolCall("other"), ToolCall("send"), "1"], ["2"]])
    assert (calls, played.batches[0]["rewards"]) == (["sent"], [1, 0])


def test_a_grader_of_the_transcript_reads_the_text_beside_a_call(play):
    def polite(answer, task, transcript):
        return any("please" in message.content for message in transcript)

    script = [agentgym.Message("assistant", "One moment, please.", [COUNT])]
    played = play(Counter, [script, [COUNT]], env_options={"reward": {"outcome": "grade", "polite": polite}})
    assert played.batches[0]["rewards"] == [2, 1]


def test_a_second_play_that_gets_other_results_is_not_the_one_that_is_scored(play):
    tickets = itertools.count(100)

    class Queue(Counter):
        @agentgym.tool
        def take_ticket(self) -> int:
            """Take a ticket."""
            self.count = next(tickets)
            return self.count

        def grade(self, answer):
            return answer == str(self.count)

    with pytest.warns(UserWarning, match="cannot be played twice"):
        played = play(Queue, [[ToolCall("other"), ToolCall("take_ticket"), "100"], []])
    assert played.results(0)[-1] == "100"
    assert played.batches[0]["rewards"] == [1, 0]
    assert Counter.open == []


class Manners(agentgym.Env):
    """Reads the whole of one reply. It pays 1 for a "please", and 2 for a thought."""

    reads_reasoning = True

    def __init__(self):
        self.tasks = agentgym.load_tasks(SUMS, heldout=0)
        self.tools = [{"type": "function", "function": {"name": "wave", "parameters": {"type": "object"}}}]

    def step(self, action):
        message = agentgym.Message.from_action(action)
        reward = ("please" in message.content) + 2 * ("Hmm" in message.reasoning)
        return "Done.", reward, True, False, {"success": reward > 0}


def test_an_environment_that_takes_whole_replies_gets_their_text_and_reasoning(play):
    replies = [
        ("Wait, please.", ToolCall("wave")),
        ("<think>\nHmm.\n</think>\n", ToolCall("wave")),
        ("<think>\nHmm.\n</think>\n", ToolCall("say", {"text": "Wait, please."})),
    ]
    scripts = [[agentgym.Message("assistant", text, [call])] for text, call in replies]
    assert play(Manners, scripts, text_tool="say").batches[0]["rewards"] == [1, 2, 3]


def test_each_task_has_its_own_tools_and_history(tmp_path):
    def add(a: int, b: int) -> int:
        """Add."""
        return a + b

    def negate(a: int) -> int:
        """Negate."""
        return -a

    history = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Negate 1."}]
    rows = [
        {"prompt": "Add.", "answer": "1", "tools": ["add"]},
        {"prompt": history, "answer": "2", "tools": ["negate"]},
    ]
    arguments = agentgym.for_trl(lambda: agentgym.ToolEnv([add, negate], rows, heldout=0))
    assert "eval_dataset" not in arguments
    played = Trl(arguments, [[ToolCall("negate", {"a": 1}), "2"], ["1"]], tmp_path)
    played.trainer.train()
    assert [batch["rewards"] for batch in played.batches] == [[0, 1], [1, 0]]
    assert played.results(0) == ["-1"]
    assert [text in played.prompts[0] for text in ("Be brief.", '"negate"', '"add"')] == [True, True, False]


def test_questions_without_tools_are_graded(play):
    played = play(lambda: agentgym.ToolEnv(data=SUMS, heldout=0), [["1"], ["7"]])
    assert played.batches[0]["rewards"] == [1, 0]


def test_a_text_game_is_played_through_the_text_tool(play):
    [tree] = agentgym.collect("GuessNumber-v0", "oracle", tasks=["0"])
    [ours] = tree.episodes
    moves = [ToolCall("say", {"text": turn.action.text}) for turn in ours.turns]
    played = play("GuessNumber-v0", [moves, [ToolCall("say", {"words": "1"})]], text_tool="say")
    assert played.batches[0]["rewards"] == pytest.approx([ours.reward, 0])
    assert ours.success
    assert played.results(0)[0] == ours.turns[0].observation.text
    assert played.results(1) == ['Error: call say by itself, with a string as "text".']


def test_a_simulated_user_and_a_judge_are_reached_by_their_roles(play):
    def user(messages, tools):
        return "###STOP###" if "Cancelled" in messages[-1].content else "Cancel A0."

    def judge(messages, tools):
        return "YES"

    env = str(ROOT / "envs/support.py")
    models = {"user": user, "judge": judge}
    task = agentgym.for_trl(env, models=models, text_tool="say")["train_dataset"][0]["task"]
    cancel = ToolCall("cancel_order", {"order_id": f"A{task}"})
    played = play(env, [[ToolCall("say", {"text": "Sure?"}), cancel, "Cancelled."], []], models=models, text_tool="say")
    assert played.results(0) == ["Cancel A0.", "Cancelled."]
    assert played.batches[0]["rewards"] == [1, 0]
    assert our_episode(env, task, ["Sure?", cancel, "Cancelled."], models=models).reward == 1


def test_a_mix_has_the_tools_of_each_part_and_warns_of_its_weights():
    with pytest.warns(UserWarning, match="weights of the mix have no effect"):
        arguments = agentgym.for_trl("Mix-v0", env_options={"parts": ["Lookup-v0", SHOP]})
    rows = arguments["eval_dataset"]
    assert {(row["task"].partition("/")[0], row["environment"]) for row in rows} == {
        ("Lookup", "tools-0"),
        ("shop", "tools-1"),
    }


@pytest.mark.parametrize(
    ("env", "options", "error"),
    [
        ("GuessNumber-v0", {}, r'GuessNumber-v0 goes on after a reply in plain text.*text_tool="say"'),
        ("KuhnPoker-v0", {}, "goes on after a reply in plain text"),
        ("TicTacToe-v0", {"env_options": {"opponent": "policy"}}, "several seats.*Name an opponent"),
        ("FrozenLake-v0", {"env_options": {"observation": "image"}}, "shows pictures.*agentgym.train"),
        (str(ROOT / "envs/support.py"), {}, 'no model with the role "(user|judge)"'),
        ("Lookup-v0", {"text_tool": "answer"}, 'has a tool "answer" of its own'),
        ("Lookup-v0", {"text_tool": True}, "give a name for the tool"),
    ],
)
def test_what_trl_cannot_play_is_refused_at_the_start(env, options, error):
    with pytest.raises(ConfigError, match=error):
        agentgym.for_trl(env, **options)


def test_dropping_the_columns_is_explained(play):
    with pytest.raises(ConfigError, match=r'no "task".*remove_unused_columns'):
        play("Lookup-v0", [[], []], {"remove_unused_columns": True})

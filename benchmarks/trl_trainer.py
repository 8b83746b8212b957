"""TRL's `GRPOTrainer` on an agentgym recipe: the same environment, tasks, tokens and limits."""

import gc
import math
import os
import tempfile
import time

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # as agentgym sets for itself

import datasets
import torch
import transformers
import trl

import agentgym
from agentgym.chat.chat import Chat
from agentgym.core.completion import Completion
from agentgym.gym.steps import read_start, read_step
from agentgym.learner.optimizer import schedule_factor
from agentgym.learner.settings import UpdateSettings
from agentgym.methods.tasks.shuffled import shuffled

# Room for the longest workload's tokens, in pages small enough that short prompts share some.
CONTINUOUS_BATCHING = {"page_size": 32, "num_blocks": 1024, "max_batch_tokens": 512}


def make_env(recipe):
    options = dict(recipe["env"])
    return agentgym.make(options.pop("id"), **options)


class Game:
    """One episode, whose tokens are only ever appended to."""

    def __init__(self, recipe, chat, task):
        self.env, self.chat, self.reward, self.ended = make_env(recipe), chat, 0.0, False
        first = read_start(*self.env.reset(seed=0, options={"task": task}))
        system = [agentgym.Message("system", self.env.system_prompt)] if self.env.system_prompt else []
        self.node = chat.prompt([*system, *self.env.examples, first], self.env.tools)

    def play(self, tokens):
        self.node = self.chat.action(self.node, Completion(tuple(tokens), (), "stop"), self.env.tools)
        [message] = self.node.messages
        step = self.env.step(message if message.tool_calls else message.content)
        result, self.reward = read_step(step), self.reward + step[1]
        self.ended = result.ended
        if not self.ended:
            self.node = self.chat.observation(self.node, result.messages)


def roll_out(recipe, trainer, tasks, turns=math.inf):
    """Each turn is one batch through TRL's own generation, as in its own tool loop."""
    chat = Chat(trainer.processing_class)
    games = [Game(recipe, chat, task) for task in tasks]
    while turns and (live := [game for game in games if not game.ended]):
        turns -= 1
        replies = trainer._generate_single_turn([game.node.context() for game in live], None, {}, 1)[0]
        for game, reply in zip(live, replies, strict=True):
            game.play(reply)
    return as_batch(games)


def as_batch(games):
    paths = [game.node.path() for game in games]
    return {
        "prompt_ids": [list(path[0].tokens) for path in paths],
        "completion_ids": [[token for node in path[1:] for token in node.tokens] for path in paths],
        "env_mask": [[int(node.kind == "action") for node in path[1:] for _ in node.tokens] for path in paths],
        "logprobs": None,
        "score": [game.reward for game in games],
    }


def build(recipe, micro_batch, rollout_func, episodes, continuous=False):
    update = UpdateSettings.read(recipe["update"])
    config = trl.GRPOConfig(
        output_dir=tempfile.gettempdir(),
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        optim="adamw_torch_fused",
        model_init_kwargs={"dtype": torch.float32},
        generation_kwargs={"use_cache": True},
        use_transformers_continuous_batching=continuous,
        transformers_continuous_batching_config=CONTINUOUS_BATCHING,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=episodes // micro_batch,
        num_generations=min(recipe["sampler"]["samples"], episodes),
        max_completion_length=recipe["rollout"]["max_turn_tokens"],
        learning_rate=update.learning_rate,
        adam_beta1=update.beta1,
        beta=0.0,
        loss_type="dapo",  # a mean over the step's sampled tokens, as agentgym's default is
        seed=recipe.get("seed", 0),
        max_steps=10_000,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    transformers.logging.disable_progress_bar()
    trainer = trl.GRPOTrainer(
        recipe["model"]["name"],
        reward_funcs=lambda score, **_: score,
        args=config,
        train_dataset=datasets.Dataset.from_dict({"prompt": ["unused"] * 10_000}),
        rollout_func=rollout_func,
    )
    # TRL's own warm-up would spend its first step at a rate of 0.
    trainer.create_optimizer()
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
        trainer.optimizer, lambda steps_taken: schedule_factor(update, steps_taken + 1, config.max_steps)
    )
    return trainer


def tasks_of(recipe, step):
    chosen = shuffled(make_env(recipe).tasks.split("train"), recipe["tasks_per_step"], step, recipe.get("seed", 0))
    return [task.id for task in chosen for _ in range(recipe["sampler"]["samples"])]


def train(recipe, micro_batch, continuous, gate):
    """Train without end. Between steps, `gate` is given the last one's record and the model."""
    record = {}

    def rollout_func(prompts, trainer):
        tasks = tasks_of(recipe, trainer.state.global_step + 1)
        gate(record, trainer.model)
        began = time.perf_counter()
        found = roll_out(recipe, trainer, tasks)
        record.update(generation_seconds=time.perf_counter() - began, tokens_sampled=sum(map(sum, found["env_mask"])))
        return found

    build(recipe, micro_batch, rollout_func, len(tasks_of(recipe, 1)), continuous).train()


def sweep_generation(recipe):
    """The seconds that one task's first turn takes without and with continuous batching, which not every model has."""
    tasks = tasks_of(recipe, 1)[: recipe["sampler"]["samples"]]
    seconds = {}
    for continuous in (False, True):
        trainer = build(recipe, 1, lambda *_: None, len(tasks), continuous)
        began = time.perf_counter()
        try:
            roll_out(recipe, trainer, tasks, turns=1)
        except Exception as error:
            if not continuous:
                raise
            print(f"TRL cannot use continuous batching here: {error!r}")
        else:
            seconds[continuous] = time.perf_counter() - began
    return seconds


def sweep(recipe, sizes):
    """The seconds that one update of the same episodes takes at each micro-batch size."""
    episodes, found, seconds = max(sizes), {}, {}

    def rollout_func(prompts, trainer):
        found.update(found or roll_out(recipe, trainer, tasks_of(recipe, 1)[:episodes]))
        seconds[trainer.args.per_device_train_batch_size] = -time.perf_counter()
        return dict(found)

    for size in [episodes, *sizes]:  # the largest goes first as well, so that none pays for memory's first use
        trainer = build(recipe, size, rollout_func, episodes)
        trainer.args.max_steps = 1
        trainer.train()
        seconds[size] += time.perf_counter()
        del trainer
        gc.collect()
    return seconds

"""A step of the Zoom recipe with and without sharing, and in TRL. Needs the `bench` extra and an idle machine."""

import argparse
import contextlib
import json
import os
import tempfile
import time
import tomllib
from pathlib import Path
from statistics import median

import gymnasium
import sides

import agentgym

RECIPE = Path(__file__).parent.parent / "trainers" / "zoom_smolvlm.toml"


def warm_start(recipe, out):
    """A few supervised steps, after which every side's model uses the tool."""
    short = {"warm_start.steps": 5, "steps": 1, "tasks_per_step": 1, "eval.tasks": 0}
    return str(agentgym.train(recipe, short, out=out, progress=False).path / "model")


class Unshareable(gymnasium.Wrapper):
    """Adds bytes after the end of each picture's file, which changes its hash and none of its pixels."""

    def _marked(self, info):
        return info | {"images": [image + os.urandom(8) for image in info.get("images", ())]}

    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        return observation, self._marked(info)

    def step(self, action):
        *result, info = self.env.step(action)
        return *result, self._marked(info)


def unshared(gate, recipe):
    """No two episodes share a picture or anything after it, and each is a row of its own in the update."""
    agentgym.register("UnsharedZoom-v0", lambda: Unshareable(agentgym.make(recipe["env"]["id"])))
    sides.ours(gate, recipe, {"env": "UnsharedZoom-v0", "update.packing": False})


def play_in_trl(recipe, trainer, tasks):
    """Each turn is one batch through TRL's own generation. Returns the games, and the pictures of each."""
    import trl_trainer

    from agentgym.chat.chat import Chat
    from agentgym.chat.images.processor import ImageProcessor

    processor = trainer.processing_class
    chat = Chat(
        processor.tokenizer, images=ImageProcessor(processor.image_processor, trainer.model.config, processor.tokenizer)
    )
    games = [trl_trainer.Game(recipe, chat, task) for task in tasks]

    def pictures(game):
        return [image.open() for node in game.node.path() for message in node.messages for image in message.images]

    while live := [game for game in games if not game.ended]:
        shown = list(map(pictures, live))
        pixels = dict(processor.image_processor(shown, return_tensors="pt"))
        replies = trainer._generate_single_turn([game.node.context() for game in live], shown, pixels, 1)[0]
        for game, reply in zip(live, replies, strict=True):
            game.play(reply)
    return games, list(map(pictures, games))


def in_trl(gate, recipe, micro_batch):
    """TRL's own tool loop refuses this model's template, so the episodes come through its `rollout_func`."""
    import trl_trainer

    played = {}
    record = {}
    episodes = len(trl_trainer.tasks_of(recipe, 1))
    trainer = trl_trainer.build(recipe, micro_batch, lambda *_: dict(played), episodes)
    trainer.model.model.vision_model.requires_grad_(False)
    trainer.model.model.connector.requires_grad_(False)
    score = trainer._generate_and_score_completions

    def play_and_score(inputs):
        gate(lambda: record)
        began = time.perf_counter()
        games, pictures = play_in_trl(recipe, trainer, trl_trainer.tasks_of(recipe, trainer.state.global_step + 1))
        played.update(trl_trainer.as_batch(games))
        record.update(generation_seconds=time.perf_counter() - began, tokens_sampled=sum(map(sum, played["env_mask"])))
        return score([{"prompt": [{"role": "user", "content": "unused"}], "images": own} for own in pictures])

    trainer._generate_and_score_completions = play_and_score
    with sides.reusing_memory():
        trainer.train()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--micro-batch", type=int, default=8, help="TRL's")
    parser.add_argument("--tasks", type=int, default=2, help="in a step; the recipe has 16")
    parser.add_argument("--model", help="a model that the recipe has trained; by default a short warm start makes one")
    arguments = parser.parse_args()
    recipe = tomllib.loads(RECIPE.read_text())
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        recipe["model"] = {"name": arguments.model or sides.apart(warm_start, recipe, scratch)}
        recipe["tasks_per_step"] = arguments.tasks
        del recipe["warm_start"]
        trainers = {
            "agentgym": (sides.ours, recipe),
            "unshared": (unshared, recipe),
            "trl": (in_trl, recipe, arguments.micro_batch),
        }
        running = {name: stack.enter_context(sides.Side(*each)) for name, each in trainers.items()}
        rounds = [{name: side.step() for name, side in running.items()} for _ in range(arguments.steps)]
    figures = ("seconds", "generation_seconds", "tokens_sampled", "peak_memory_gb")
    results = {name: {key: median(taken[name][key] for taken in rounds) for key in figures} for name in trainers}
    for found in results.values():
        found["times_as_long"] = found["seconds"] / results["agentgym"]["seconds"]
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()

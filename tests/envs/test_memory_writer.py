"""`MemoryWriter-v0`: a memory reaches the player for one game, and is paid by that game."""

import pytest

import agentgym


class Password(agentgym.Env):
    """One move, which wins if it is the task's word. The reply gives the word away."""

    blocking = False
    tasks = agentgym.load_tasks([{"prompt": "Guess.", "word": word} for word in ("fig", "plum")], heldout=0)

    def step(self, action):
        return f"It was {self.task['word']}.", float(action == self.task["word"]), True, False, {}


def says_the_last_word(messages, tools):
    assert sum(message.role != "system" for message in messages) == 1  # nothing is left of an earlier game
    return messages[0].content.split()[-1]


@pytest.mark.parametrize(
    ("memories", "rewards"),
    [(["plum", "plum", "plum"], [1, 1, 1]), (["plum", "", "plum"], [1, 0, 1]), (["fig", "plum", "fig"], [0, 1, 0])],
)
def test_each_memory_earns_the_score_of_the_next_game_alone(memories, rewards):
    env = agentgym.make("MemoryWriter-v0", game=Password, player=says_the_last_word)
    record, _ = env.reset(seed=0, options={"task": "1"})
    assert record == "Game 1 of 4:\nGuess.\nPlayer: Guess.\nIt was plum.\nScore: 0"
    steps = [env.step(memory) for memory in memories]
    assert [step[1] for step in steps] == rewards
    assert [step[2] for step in steps] == [False, False, True]
    assert steps[-1][4]["success"] == all(rewards)


def test_a_player_that_fails_makes_an_error_and_not_a_loss():
    def away(messages, tools):
        raise OSError("The server is away.")

    [tree] = agentgym.collect(lambda: agentgym.make("MemoryWriter-v0", game=Password, player=away), "random", limit=1)
    assert all("away" in episode.error for episode in tree.episodes)

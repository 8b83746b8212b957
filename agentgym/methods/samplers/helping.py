"""What the samplers share that help the policy with a task."""

from dataclasses import replace

from agentgym.seams import ConfigError, Env, Episode, Node, Runner


def all_failed(episodes: list[Episode]) -> bool:
    """Whether the policy tried and never succeeded. Errors alone say nothing about the task."""
    tried = any(episode.error is None and episode.turns for episode in episodes)
    return tried and not any(episode.success for episode in episodes)


def check_oracle(env: Env, remedy: str) -> None:
    env.reset(seed=0)
    try:
        env.oracle()
    except NotImplementedError:
        raise ConfigError(f"This environment has no oracle to take guidance from. {remedy}") from None


def written_solution(runner: Runner, field: str) -> str:
    """The text in one of the task's fields. An episode of the task must have begun."""
    task = runner.fields
    assert task is not None
    if field not in task:
        raise ConfigError(f'Task {task.id} has no "{field}" field. Add one, or change sampler.solution.')
    return str(task[field] or "")


def under_prompt(episode: Episode, prompt: Node, *, keep_logprobs: bool = False) -> Episode:
    """The same tokens under another prompt, as a guided episode.

    Args:
        keep_logprobs: Whether the policy loss's ratio is taken against the prompt that they were sampled under.
            Otherwise the learner finds its own log-probs, as if they had been sampled under the new one.
    """
    turns = []
    context = prompt
    for turn in episode.turns:
        action = replace(turn.action, parent=context, logprobs=turn.action.logprobs if keep_logprobs else ())
        observation = turn.observation and replace(turn.observation, parent=action)
        turns.append(replace(turn, action=action, observation=observation))
        context = observation or action
    return replace(episode, prompt=prompt, turns=tuple(turns), guided=True)

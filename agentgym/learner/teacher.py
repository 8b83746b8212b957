"""Another model's view of the policy's tokens, perhaps with a note that the policy did not see."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from agentgym.base.concurrency import run_sync
from agentgym.base.errors import ConfigError, warn_once
from agentgym.chat.chat import Chat
from agentgym.core.batch import Kind
from agentgym.core.images.tokens import model_inputs, own_inputs
from agentgym.core.tree import Usage
from agentgym.learner.copies import move_towards
from agentgym.learner.rows import Row
from agentgym.models.local.language_model import LanguageModel
from agentgym.models.local.scoring.logprobs import Comparison, Scores
from agentgym.models.local.scoring.packing import Pack
from agentgym.models.local.scoring.walk import Scorer, Wanted
from agentgym.models.token_rows import TokenRow
from agentgym.seams import TeacherNeeds


@dataclass(eq=False, kw_only=True)
class TeacherRow(TokenRow):
    columns: list[int] = field(default_factory=list)
    """Which of the student's scored tokens these are."""


class Teacher:
    """A named model, or else a moving average of the student that belongs to this teacher alone."""

    def __init__(self, student: LanguageModel, chat: Chat, needs: TeacherNeeds) -> None:
        self.needs = needs
        self._student = student
        self._chat = chat
        self._role = needs.model._find_role() if needs.model else None
        self.average = None if self._role else student.whole_snapshot()  # each rank asks it at times of its own
        local = self._role.local() if self._role else None
        self._model = local.model if local else self.average
        """None if it is on a server."""
        if self._role and self._model and self._model.vocabulary < student.vocabulary:
            raise ConfigError(
                f'The teacher "{self._role.name}" has {self._model.vocabulary} outputs, so it cannot score all '
                f"{student.vocabulary} of the policy's. Choose a teacher of at least the policy's size."
            )

    def row_for(self, row: Row) -> TeacherRow | None:
        """The tokens as the teacher reads them. None if it has no note for them, or no room."""
        if not row.tokens:
            return None
        seen: TeacherRow | None
        if self.needs.note is None:
            seen = _same_tokens(row, row.paths, shift=0)
        else:
            seen = self._with_note(row, self.needs.note(row.episode, row.group))
        limit = self._model.context_length if self._model else None
        if seen and limit and max(map(len, seen.paths)) > limit:
            if self._role:
                warn_once(f'Some episodes are not taught, since "{self._role.name}" reads at most {limit} tokens.')
            return None
        return seen

    def _with_note(self, row: Row, note: str | Mapping[int, str] | None) -> TeacherRow | None:
        prompt = row.episode.prompt
        if not (note and prompt):
            return None
        if not isinstance(note, str):
            return self._with_turn_notes(row, note)
        plain = list(own_inputs(prompt))
        if any(path[: len(plain)] != plain for path in row.paths):
            warn_once("Episodes are not taught if a context, such as a summary, does not begin with their prompt.")
            return None
        noted = self._chat.with_note(prompt, note)
        return _same_tokens(row, [noted + path[len(plain) :] for path in row.paths], len(noted) - len(plain))

    def _with_turn_notes(self, row: Row, notes: Mapping[int, str]) -> TeacherRow | None:
        """Each named turn is a path of its own, so that it sees no other turn's note."""
        seen = TeacherRow()
        for number, note in notes.items():
            pairs = enumerate(zip(row.turns, row.kinds, strict=True))
            columns = [column for column, pair in pairs if pair == (number, Kind.ACTION)]
            if not columns:
                continue
            action = row.episode.turns[number].action
            before = action.parent
            assert before is not None
            context = [*(model_inputs(before.parent) if before.parent else ()), *self._chat.with_note(before, note)]
            context += action.tokens[: action.given]
            tokens = [row.tokens[column] for column in columns]
            seen.places += [(len(seen.paths), len(context) - 1 + offset) for offset in range(len(tokens))]
            seen.paths.append(context + tokens[:-1])
            seen.tokens += tokens
            seen.kinds += [Kind.ACTION] * len(tokens)
            seen.columns += columns
        return seen if seen.tokens else None

    def logprobs(self, scorer: Scorer, rows: Sequence[TeacherRow]) -> list[list[float]]:
        """The log-probs of each row's tokens. All rows go through one tree, so what they share is computed once."""
        if self._model is None:
            assert self.needs.model is not None
            return [each.tolist() for each in run_sync(self.needs.model._score_rows(rows, scorer.temperature))]
        pack = self._pack(scorer, rows)
        found: dict[TeacherRow, list[float]] = {}
        for group, scores in scorer.scores(self._model, pack):
            found |= {row: logp[: len(row.tokens)] for row, logp in zip(group, scores.logp.tolist(), strict=True)}
        return [found[row] for row in rows]

    def comparison(self, scorer: Scorer, rows: Sequence[Row]) -> Comparison | None:
        """The teacher's hidden states for these rows, from which its logits are made a chunk at a time.

        They wait on the host, and take as much room as one layer's activations for the same tokens.
        """
        model = self._model
        if not (self.needs.divergence and rows):
            return None
        assert model is not None
        pack = self._pack(scorer, [_same_tokens(row, row.paths, shift=0) for row in rows])
        states: dict[TeacherRow, Tensor] = {}
        for group, scores in scorer.scores(model, pack, Wanted(head=torch.nn.Identity(), logits=False)):
            states |= {row: line[: len(row.tokens)] for row, line in zip(group, scores.outputs.cpu(), strict=True)}
        hidden = torch.cat([states[row] for row in pack.rows])
        return Comparison(hidden, lambda part: model.logits(part.to(model.device)), self.needs.divergence)

    @torch.no_grad()
    def score_likeliest(self, scorer: Scorer, rows: Sequence[Row], student: Scores) -> tuple[Tensor, Tensor]:
        """The teacher's log-probs of the sampled tokens, and of the student's likeliest. They are 0 where untaught."""
        model = self._model
        assert model is not None
        logp = torch.zeros_like(student.logp)
        top_logp = torch.zeros_like(student.top_logp)
        lines = {row.teacher: line for line, row in enumerate(rows) if isinstance(row.teacher, TeacherRow)}
        pack = self._pack(scorer, list(lines))
        own_ids = [student.top_ids[lines[row], row.columns] for row in pack.rows]
        wanted = Wanted(top=torch.cat(own_ids).to(model.device) if own_ids else 0)
        for group, scores in scorer.scores(model, pack, wanted):
            for index, row in enumerate(group):
                logp[lines[row], row.columns] = scores.logp[index, : len(row.tokens)].to(logp)
                top_logp[lines[row], row.columns] = scores.top_logp[index, : len(row.tokens)].to(logp)
        return logp, top_logp

    def follow(self) -> None:
        """Move the teacher's own average towards the student's present weights."""
        if self.average:
            move_towards(self.average, self._student, self.needs.rate)

    def _pack(self, scorer: Scorer, rows: Sequence[TeacherRow]) -> Pack[TeacherRow]:
        assert self._model is not None
        pack = scorer.pack(self._model, rows)
        if self._role and pack.rows:
            self._role.count(Usage(pack.token_count, 0), calls=len(pack.rows))
        return pack


def _same_tokens(row: Row, paths: list[list[int]], shift: int) -> TeacherRow:
    places = [(path, position + shift) for path, position in row.places]
    return TeacherRow(paths=paths, places=places, tokens=row.tokens, kinds=row.kinds, columns=list(range(len(places))))

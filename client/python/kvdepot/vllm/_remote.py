"""Calls to the daemons of other machines, which the scheduler cannot reach itself.

A call travels with a step to the ranks there, and each makes it with its own client. The answers
come back with the output of that step, or of a later one.
"""

import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from kvdepot import Client, Error, Hit, Lookup
from kvdepot.connector.hints import SentHints
from kvdepot.connector.statistics import Statistics

# Seconds that a rank waits for new lookups, so that their answers go back with the same step.
_PATIENCE = 0.001

# The hits, by the id of the question and the rank.
Answers = dict[tuple[int, int], Hit]


@dataclass(frozen=True)
class RemoteCall:
    ranks: Sequence[int]
    make: Callable[[Client], Lookup | None]  # It must be picklable.
    question: int | None = None  # An id, if the scheduler wants the answers.


@dataclass
class Question:
    ranks: Sequence[int]
    answers: dict[int, Hit] = field(default_factory=dict)  # By rank.
    is_wanted: bool = True

    def is_answered(self) -> bool:
        return len(self.answers) == len(self.ranks)


class RemoteRanks:
    """The scheduler's end."""

    def __init__(self) -> None:
        self.ranks: Sequence[int] = ()  # As its own daemon last listed them.
        self._ids = itertools.count()
        self._unsent: list[RemoteCall] = []
        self._questions: dict[int, Question] = {}

    def ask(self, look_up: Callable[[Client], Lookup]) -> Question:
        """The leases in its answers must be loaded or released, or the question abandoned."""
        question = Question(self.ranks)
        if self.ranks:
            self._unsent.append(RemoteCall(self.ranks, look_up, number := next(self._ids)))
            self._questions[number] = question
        return question

    def abandon(self, question: Question) -> None:
        question.is_wanted = False
        self.release({rank: hit.lease for rank, hit in question.answers.items()})

    def hint(self, send: Callable[[Client], Lookup]) -> None:
        if self.ranks:
            self._unsent.append(RemoteCall(self.ranks, send))

    def release(self, leases: Mapping[int, int]) -> None:
        """Takes a lease for each rank."""
        for rank, lease in leases.items():
            if lease:
                self._unsent.append(RemoteCall([rank], partial(Client.release, lease=lease)))

    def take_calls(self) -> list[RemoteCall]:
        calls, self._unsent = self._unsent, []
        return calls

    def answered(self, answers: Answers) -> None:
        for (number, rank), hit in answers.items():
            question = self._questions[number]
            question.answers[rank] = hit
            if not question.is_wanted:
                self.release({rank: hit.lease})
            if question.is_answered():
                del self._questions[number]

    def needs_steps(self) -> bool:
        """Whether a lease could be left behind if the engine stopped stepping now."""
        return bool(self._unsent or self._questions)


class RankCalls:
    """A rank's end."""

    def __init__(self, rank: int, statistics: Statistics) -> None:
        self._rank = rank
        self._statistics = statistics
        self._hints = SentHints(statistics)
        self._lookups: dict[int, Lookup | None] = {}
        self._deadline = 0.0

    def start(self, calls: Iterable[RemoteCall], client: Client | None) -> None:
        """There is no client while the engine is asleep."""
        for call in calls:
            if self._rank not in call.ranks:
                continue
            pending = call.make(client) if client else None
            if call.question is not None:
                self._lookups[call.question] = pending
                self._deadline = time.monotonic() + _PATIENCE
            elif pending:
                self._hints.add(pending)

    def take_answers(self) -> Answers:
        self._hints.poll()
        answers: Answers = {}
        for number, lookup in list(self._lookups.items()):
            if lookup and not lookup.done(timeout=max(self._deadline - time.monotonic(), 0)):
                continue
            hit = lookup.wait() if lookup else Hit(0, 0, Error("UNAVAILABLE", "the rank is asleep"))
            self._statistics.call_ended("lookups", hit.error)
            answers[number, self._rank] = hit
            del self._lookups[number]
        return answers

"""Drafts for speculative decoding, by n-gram lookup and with no draft model.

A draft is the text that followed an earlier occurrence of the reply's last tokens: in the reply
itself, its prompt, a sibling reply to the same prompt, or a reply of an earlier RL step. The
engine samples after each draft token with the request's own random numbers, and keeps the samples
up to the first that differs from the draft. So a draft changes the speed, and never the tokens.

Draft lengths follow from counts of right and wrong predictions, and never from timings, so that a
resumed run forms the same batches. Predictions are counted whether or not they were verified.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, count, zip_longest
from typing import NamedTuple

from pluton.engine.request import EngineRequest

_MAX_HISTORY_TOKENS = 2**14
_NGRAM_SIZES = (6, 3, 2)
_MAX_MATCH_LENGTH = 16  # longer matches share one count
_PRIOR_WEIGHT, _DECAY = 4, 0.98
_MAX_SIBLINGS = 32
_SEPARATOR = -1  # between the replies of the history


class StepCost(NamedTuple):
    """The cost of a decoding step, in units of reading the weights once."""

    per_token: float
    per_speculation: float  # such a step is not prepared in advance, and may have no graph
    max_tokens: int  # in a speculative step
    max_rows: int


STEP_COSTS = {"cpu": StepCost(0.1, 0.1, 16, 4), "cuda": StepCost(0.01, 0.15, 64, 16)}


def select_history(groups: Sequence[Sequence[list[int]]]) -> list[list[int]]:
    """Returns replies of one RL step to draft from in the next, taken from each group in turn."""
    history, remaining_count = [], _MAX_HISTORY_TOKENS
    for reply in chain(*zip_longest(*groups)):
        if reply and remaining_count:
            history.append(reply[:remaining_count])
            remaining_count -= len(history[-1])
    return history


class NgramIndex:
    """Finds the last occurrence of an n-gram in a growing list. It indexes on demand."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens, self._indexed_count = tokens, 0
        self._next_indices: dict[tuple[int, ...], int] = {}

    def find(self, ngram: tuple[int, ...]) -> int | None:
        """Returns the index of the token that follows it."""
        if self._indexed_count < len(self.tokens):
            for size in _NGRAM_SIZES:
                first = max(self._indexed_count, size)
                shifted = [self.tokens[first - size + shift : -1] for shift in range(size)]
                self._next_indices.update(zip(zip(*shifted, strict=False), count(first)))
            self._indexed_count = len(self.tokens)
        return self._next_indices.get(ngram)


@dataclass(eq=False)
class _Siblings:
    prompt: NgramIndex
    replies: deque[NgramIndex] = field(default_factory=lambda: deque(maxlen=_MAX_SIBLINGS))
    active_count: int = 0


@dataclass
class _NgramMatch:
    source: list[int]
    index: int  # of the predicted token
    length: int  # of the common suffix before it
    output_count: int  # of the request, when this was last updated


@dataclass
class _DraftState:
    prompt_hash: int
    reply: NgramIndex
    match: _NgramMatch | None = None


class Drafter:
    def __init__(self, cost: StepCost) -> None:
        self.cost = cost
        self._states: dict[EngineRequest, _DraftState] = {}
        self._siblings: dict[int, _Siblings] = {}
        self.reset([])

    def reset(self, history: Sequence[Sequence[int]]) -> None:
        """Forgets all counts. `history` holds replies of earlier steps."""
        self._history = NgramIndex(list(chain(*([*reply, _SEPARATOR] for reply in history))))
        lengths = range(_MAX_MATCH_LENGTH + 1)
        self._hit_counts = [_PRIOR_WEIGHT * max(0, 1 - 2 / (length + 1)) for length in lengths]
        self._total_counts = [float(_PRIOR_WEIGHT) for _ in lengths]

    def add(self, request: EngineRequest) -> None:
        """Call `remove` when the request ends. Its reply stays a source while a sibling runs."""
        state = _DraftState(hash(tuple(request.prompt)), NgramIndex(request.tokens))
        siblings = self._siblings.setdefault(
            state.prompt_hash, _Siblings(NgramIndex(request.prompt))
        )
        siblings.replies.append(state.reply)
        siblings.active_count += 1
        self._states[request] = state

    def remove(self, request: EngineRequest) -> None:
        if state := self._states.pop(request, None):
            siblings = self._siblings[state.prompt_hash]
            siblings.active_count -= 1
            if not siblings.active_count:
                del self._siblings[state.prompt_hash]

    def propose(self, requests: Sequence[EngineRequest]) -> dict[EngineRequest, list[int]]:
        """Returns drafts for one step of `requests`, or none if no speedup is expected."""
        cost, row_count = self.cost, len(requests)
        if not 0 < row_count <= cost.max_rows:
            return {}
        # The cost of one more token in the step, in tokens that a plain step would yield.
        token_cost = cost.per_token * row_count / (1 + cost.per_token * row_count)
        drafts, expected_gain = {}, 0.0
        for request in requests:
            if request.has_logits_processor or not (match := self._update_match(request)):
                continue
            max_length = min(cost.max_tokens // row_count, request.remaining_count) - 1
            draft, probability, expected_count = list[int](), 1.0, 1.0
            for token in match.source[match.index : match.index + max(0, max_length)]:
                length = min(match.length + len(draft), _MAX_MATCH_LENGTH)
                probability *= self._hit_counts[length] / self._total_counts[length]
                # A token is drafted only if it raises the ratio of expected tokens to cost.
                threshold = token_cost * expected_count / (1 + token_cost * len(draft))
                if token == _SEPARATOR or probability <= threshold:
                    break
                draft.append(token)
                expected_count += probability
            if draft:
                drafts[request] = draft
                expected_gain += expected_count - 1 - token_cost * len(draft)
        return drafts if expected_gain > cost.per_speculation * row_count else {}

    def _update_match(self, request: EngineRequest) -> _NgramMatch | None:
        """Counts how the last match predicted the new tokens, and looks for a longer one."""
        if (state := self._states.get(request)) is None:
            return None
        match, state.match = state.match, None
        for token in request.tokens[match.output_count :] if match else ():
            assert match is not None
            is_hit = match.source[match.index : match.index + 1] == [token]
            length = min(match.length, _MAX_MATCH_LENGTH)
            self._hit_counts[length] = self._hit_counts[length] * _DECAY + is_hit
            self._total_counts[length] = self._total_counts[length] * _DECAY + 1
            if not is_hit:
                match = None
                break
            match = _NgramMatch(
                match.source, match.index + 1, match.length + 1, match.output_count + 1
            )
        if match and match.index == len(match.source):
            match = None
        state.match = self._find_match(request, state, match.length if match else 0) or match
        return state.match

    def _find_match(
        self, request: EngineRequest, state: _DraftState, min_length: int
    ) -> _NgramMatch | None:
        siblings, longest = self._siblings[state.prompt_hash], _NGRAM_SIZES[0]
        suffix = (*request.prompt[-longest:], *request.tokens[-longest:])
        sources = state.reply, siblings.prompt, *siblings.replies, self._history
        for size in _NGRAM_SIZES:
            for source in sources if min_length < size <= len(suffix) else ():
                if (index := source.find(suffix[-size:])) is not None:
                    return _NgramMatch(source.tokens, index, size, len(request.tokens))
        return None

"""Runs reasoning-gym in a worker, since it imports slowly, prints and reseeds global RNGs."""

import io
import json
import random
import warnings
from contextlib import redirect_stdout
from typing import Any

from pluton.core.errors import UserError


class ReasoningGymWorker:
    def __init__(self) -> None:
        warnings.simplefilter("ignore")
        import reasoning_gym

        self._create_dataset = reasoning_gym.create_dataset
        self._scorers: dict[str, Any] = {}

    def generate(self, name: str, options: dict[str, Any], seed: int, count: int) -> Any:
        """Returns `count` tasks, round-tripped through JSON to match those read from a file."""
        try:
            dataset = self._create_dataset(name, **options, seed=seed, size=count)
        except (AssertionError, TypeError, ValueError) as error:
            raise UserError(f"`difficulty` of {name}: {error}.") from None
        random.seed(seed)  # some generators use the global RNG
        with redirect_stdout(io.StringIO()):
            return json.loads(json.dumps(list(dataset), default=str))

    def is_answer_correct(self, name: str, options: dict[str, Any], task: Any, answer: str) -> bool:
        if name not in self._scorers:
            self._scorers[name] = self._create_dataset(name, **options, seed=0, size=1)
        try:
            return bool(self._scorers[name].score_answer(answer, task) >= 1)
        except Exception:  # the reference passed at load time, so the answer is malformed
            return False

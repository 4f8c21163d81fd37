"""A judge at an OpenAI-compatible URL: one call for each sample."""

import asyncio
import time
from typing import Any

import openai

from pluton.core.console import log_info
from pluton.judge.endpoint import REJECTION_STATUS_CODES, Endpoint
from pluton.judge.replies import TokenLogprobs, build_ratings_schema, parse_ratings
from pluton.judge.rubric import (
    JudgePrompt,
    JudgeUnavailableError,
    Ratings,
    UnjudgeableSampleError,
    UnscoredError,
)
from pluton.judge.settings import CallSettings

OUTAGE_TIMEOUT_SECONDS = 15 * 60.0
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 1.0, 15.0
_MAX_ATTEMPTS = 4  # for one sample, which may be what crashes the server
_MAX_ATTEMPTS_WHILE_HEALTHY = 2
# Servers reject these options with different errors, so each set is tried until one works.
_OPTION_SETS = [
    ("logprobs", "structured", "greedy"),
    ("structured", "greedy"),
    ("logprobs", "greedy"),
    ("structured",),
    ("greedy",),
    (),
]


def _is_transient(error: openai.APIError) -> bool:
    if isinstance(error, openai.APIStatusError):
        is_retryable = error.status_code in (408, 429) or error.status_code >= 500
        return is_retryable and error.code != "insufficient_quota"
    return isinstance(error, openai.APIConnectionError)


def _may_be_caused_by_sample(error: openai.APIError) -> bool:
    if isinstance(error, openai.APIStatusError):
        return error.status_code == 500
    return isinstance(error, openai.APITimeoutError)


class RemoteJudge:
    def __init__(self, address: str, key_variable: str | None, settings: CallSettings) -> None:
        self._endpoint = Endpoint(address, key_variable, settings, "judge")
        self.name = self.identity = self._endpoint.name
        self.max_concurrency, self._option_sets, self._has_logprobs = (
            settings.concurrency,
            _OPTION_SETS,
            True,
        )
        self._allows_retries = settings.retries > 0
        # The last prompt that the server answered. Sending it again is the health check.
        self._probe: JudgePrompt | None = None
        self._answer_count = self._outage_count = 0
        self._has_timed_out = False  # in an outage, with no answer since
        self._health_check_lock = asyncio.Lock()

    async def rate_prompt(self, prompt: JudgePrompt) -> Ratings:
        """Retries through an outage. Raises JudgeUnavailableError on timeout, or UnscoredError."""
        healthy_failure_count = 0
        for _ in range(_MAX_ATTEMPTS):
            outage_count = self._outage_count
            try:
                return await self._request_ratings(prompt)
            except openai.APIError as error:
                last_error = error
            await self._wait_until_healthy(last_error, prompt)
            healthy_failure_count += outage_count == self._outage_count
            if healthy_failure_count == _MAX_ATTEMPTS_WHILE_HEALTHY:
                if _may_be_caused_by_sample(last_error):
                    raise UnscoredError(self._endpoint.describe_error(last_error))
                break
        raise JudgeUnavailableError(self._endpoint.describe_error(last_error))

    def _check_recoverable(self, error: openai.APIError) -> None:
        """Raises JudgeUnavailableError unless `error` is from a working server that may recover."""
        has_worked = self._probe or (
            self._endpoint.has_listed_models and isinstance(error, openai.APIConnectionError)
        )
        if self._has_timed_out or not (
            has_worked and self._allows_retries and _is_transient(error)
        ):
            raise JudgeUnavailableError(self._endpoint.describe_error(error)) from None

    async def _wait_until_healthy(self, error: openai.APIError, prompt: JudgePrompt) -> None:
        """One caller probes the server with exponential backoff, while the others wait."""
        answer_count = self._answer_count
        self._check_recoverable(error)
        async with self._health_check_lock:
            self._check_recoverable(error)
            deadline, backoff_seconds = time.monotonic() + OUTAGE_TIMEOUT_SECONDS, 0.0
            while self._answer_count == answer_count:
                await asyncio.sleep(backoff_seconds)
                try:
                    await self._request_completion(self._probe or prompt)
                except UnscoredError:  # a rejection is an answer too
                    break
                except openai.APIError as probe_error:
                    self._has_timed_out = time.monotonic() >= deadline
                    self._check_recoverable(probe_error)
                    if not backoff_seconds:
                        self._outage_count += 1
                        log_info(
                            f"The judge {self.name} is unavailable "
                            f"({self._endpoint.describe_error(probe_error)}). Retrying for up to "
                            f"{OUTAGE_TIMEOUT_SECONDS / 60:g} minutes."
                        )
                backoff_seconds = min(
                    2 * backoff_seconds or _MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS
                )

    async def _request_ratings(self, prompt: JudgePrompt) -> Ratings:
        completion = await self._request_completion(prompt)
        try:
            choice = completion.choices[0]
            reply = choice.message.content or choice.message.refusal or ""
            tokens: list[TokenLogprobs] = [
                (
                    token.token,
                    [
                        (candidate.token, candidate.logprob)
                        for candidate in token.top_logprobs or ()
                    ],
                )
                for token in (choice.logprobs and choice.logprobs.content) or ()
            ]
            ratings = parse_ratings(reply, tokens, prompt.scales)
        except (ValueError, LookupError, AttributeError, TypeError) as error:
            raise self._create_malformed_error(error) from None
        if self._has_logprobs and not tokens:
            self._has_logprobs = False
            log_info(f"{self.name} returns no log-probs, so its ratings are integers.")
        return ratings

    def _create_malformed_error(self, error: Exception) -> JudgeUnavailableError:
        return JudgeUnavailableError(
            f"the answer is no chat completion: {self._endpoint.describe_error(error)}"
        )

    async def _request_completion(self, prompt: JudgePrompt) -> Any:
        messages: Any = [
            {"role": "system", "content": prompt.system},
            {"role": "user", "content": prompt.user},
        ]
        schema = {"name": "ratings", "schema": build_ratings_schema(prompt.scales), "strict": True}
        options: dict[str, dict[str, Any]] = {
            "logprobs": {"logprobs": True, "top_logprobs": 5},
            "structured": {"response_format": {"type": "json_schema", "json_schema": schema}},
            "greedy": {"temperature": 0},
        }
        for option_set in self._option_sets:
            request_options = {
                key: value for name in option_set for key, value in options[name].items()
            }
            try:
                completion = await self._endpoint.client.chat.completions.create(
                    model=self._endpoint.model, messages=messages, **request_options
                )
            except openai.APIStatusError as error:
                rejection = self._endpoint.describe_error(error)
                if self._endpoint.is_context_overflow(error):
                    raise UnjudgeableSampleError(rejection) from None
                if error.status_code not in REJECTION_STATUS_CODES and "logprobs" not in rejection:
                    raise
            except UnicodeEncodeError as error:
                raise UnjudgeableSampleError(
                    f"the sample is not valid Unicode: {error.reason}"
                ) from None
            except ValueError as error:
                raise self._create_malformed_error(error) from None
            else:
                self._option_sets, self._probe, self._has_timed_out = [option_set], prompt, False
                self._answer_count += 1
                return completion
        # A server that rejects every request is misconfigured.
        raise UnscoredError(rejection) if self._probe else JudgeUnavailableError(rejection)

    async def close(self) -> None:
        await self._endpoint.close()

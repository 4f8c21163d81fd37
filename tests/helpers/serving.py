"""Serves the real HTTP routes with a scripted policy."""

import asyncio
import time
from contextlib import closing, contextmanager

import pytest

from pluton.chat.stop_strings import StopStringMatcher
from pluton.core.policy import Completion, SampledToken
from pluton.serve.app import create_app
from pluton.serve.grammar import GrammarBackend
from pluton.serve.listener import ServerThread, bind_socket
from pluton.serve.request_handler import ServedModel
from pluton.serve.settings import ServeSettings


class ScriptedPolicy:
    """`script(prompt)` returns the tokens of a reply."""

    context_length = 65536

    def __init__(self, chat, script=None):
        self.chat, self.script, self.prompts = chat, script, []

    async def generate(self, prompt, sampling, on_token=None):
        self.prompts.append(prompt)
        tokens, stop = [], "length"
        matcher = StopStringMatcher(self.chat.tokenizer.decode, prompt, sampling)
        for token in self.script(prompt)[: sampling.max_new_tokens]:
            tokens.append(token)
            if on_token:
                on_token(SampledToken(token, -1.0, []))
                await asyncio.sleep(0)
            if token in sampling.stop_tokens or matcher.matches(tokens):
                stop = "stop"
                break
        return Completion(tokens, [-1.0] * len(tokens), [0] * len(tokens), stop)


@contextmanager
def serve_policy(policy, **options):
    served_model = ServedModel("scripted", policy, policy.chat, True, GrammarBackend(policy.chat))
    app = create_app(served_model, ServeSettings(**options))
    with closing(ServerThread(app, bind_socket("127.0.0.1", 0))) as listener:
        yield listener.url


def wait_until(predicate):
    for _ in range(6000):
        if predicate():
            return
        time.sleep(0.01)
    pytest.fail("The predicate was still false after 60 seconds.")


def summarize_choice(choice):
    message = choice.message
    calls = [(c.function.name, c.function.arguments) for c in message.tool_calls or ()]
    reasoning = getattr(message, "reasoning_content", "")
    return reasoning, message.content or "", calls, choice.finish_reason


def request_full_and_streamed(client, **request):
    """Returns the non-streamed and the accumulated streamed response, and asserts they match."""
    from openai.lib.streaming.chat import ChatCompletionStreamState

    response = client.chat.completions.create(model="any", **request)
    state, options = ChatCompletionStreamState(), {"include_usage": True}
    chunks = list(
        client.chat.completions.create(model="any", stream=True, stream_options=options, **request)
    )
    for chunk in chunks:
        if chunk.choices and chunk.choices[0].finish_reason:
            assert chunk.choices[0].delta.to_dict() == {}
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot
    assert list(map(summarize_choice, streamed.choices)) == list(
        map(summarize_choice, response.choices)
    )
    assert not chunks[-1].choices
    for usage in (chunks[-1].usage, response.usage):
        usage.prompt_tokens_details = None  # the second request hits the prefix cache
    assert chunks[-1].usage == response.usage
    return response, streamed

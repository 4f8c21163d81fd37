"""Opens an episode runner for a model that is served at a URL."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from pluton.core.event_loop import run_async
from pluton.core.settings import Count, GenerationSettings, NotFingerprinted, Settings
from pluton.envs.rollout import EpisodeRunner
from pluton.judge.settings import CallSettings, JudgeName


class PolicySource(Settings):
    model: JudgeName
    concurrency: Annotated[Count, NotFingerprinted] = 16


@contextmanager
def open_remote_runner(
    url: str, api_key_env: str | None, settings: GenerationSettings, call_settings: CallSettings
) -> Iterator[tuple[EpisodeRunner, str]]:
    """Yields the runner and the endpoint's name, which consists of its URL and model."""
    from pluton.envs.remote_rollout import RemoteEpisodeRunner
    from pluton.judge.endpoint import Endpoint

    endpoint = Endpoint(url, api_key_env, call_settings, "model")
    try:
        yield RemoteEpisodeRunner(endpoint, settings, call_settings.concurrency), endpoint.name
    finally:
        run_async(endpoint.close())

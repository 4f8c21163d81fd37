"""Defines the settings of environments that run model-written code."""

from typing import Annotated

from pydantic import Field

from pluton.core.settings import Integer, Positive
from pluton.envs.base import EnvSettings
from pluton.envs.sandbox.commands import MB, Limits


class SandboxedSettings(EnvSettings):
    time_limit: Positive = 10  # seconds of CPU time
    memory_limit: Annotated[Integer, Field(ge=128, le=2**20)] = 1024  # MB

    def get_limits(self) -> Limits:
        return Limits(self.time_limit, self.memory_limit * MB)

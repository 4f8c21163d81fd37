"""One OpenHands conversation, with a tool that reads the working directory. Prints the answer.

Run it with a Python that has openhands-sdk: python openhands_client.py URL TASK
"""

import sys
from pathlib import Path

from openhands.sdk import LLM, Action, Agent, Conversation, Observation, Tool
from openhands.sdk.conversation.response_utils import get_agent_final_response
from openhands.sdk.tool import ToolAnnotations, ToolDefinition, ToolExecutor, register_tool


class ReadAction(Action):
    path: str


class ReadObservation(Observation):
    pass


class ReadExecutor(ToolExecutor[ReadAction, ReadObservation]):
    def __call__(self, action: ReadAction, conversation: object = None) -> ReadObservation:
        path = Path(action.path).resolve()
        if path.parent != Path.cwd() or not path.is_file():
            return ReadObservation.from_text("The working folder has no such file.", is_error=True)
        return ReadObservation.from_text(path.read_text())


class ReadTool(ToolDefinition[ReadAction, ReadObservation]):
    @classmethod
    def create(cls, conv_state: object = None) -> list["ReadTool"]:
        tool = cls(
            description="Read a file.",
            action_type=ReadAction,
            observation_type=ReadObservation,
            annotations=ToolAnnotations(readOnlyHint=True),
            executor=ReadExecutor(),
        )
        return [tool]


def main(url: str, task: str) -> None:
    register_tool(ReadTool.name, ReadTool)
    llm = LLM(
        model="openai/granite",
        base_url=url,
        api_key="none",
        max_input_tokens=32768,
        max_output_tokens=1024,
        litellm_extra_body={"temperature": 0},  # its own `temperature` is not sent
    )
    agent = Agent(llm=llm, tools=[Tool(name=ReadTool.name)], include_default_tools=[])
    conversation = Conversation(agent, workspace=".", visualizer=None, max_iteration_per_run=5)
    conversation.send_message(task)
    conversation.run()
    print(get_agent_final_response(conversation.state.events))


if __name__ == "__main__":
    main(*sys.argv[1:])

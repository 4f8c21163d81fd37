"""The OpenHands SDK as a `harness`, with its terminal and its file editor."""

import os
from pathlib import Path

from openhands.sdk import LLM, Agent, Conversation, Tool
from openhands.tools.file_editor import FileEditorTool
from openhands.tools.terminal import TerminalTool

llm = LLM(
    model="openai/policy",
    base_url=os.environ["OPENAI_BASE_URL"],
    api_key="none",
    max_input_tokens=int(os.environ["PLUTON_CONTEXT_LENGTH"]),
    max_output_tokens=int(os.environ["PLUTON_MAX_NEW_TOKENS"]),
    timeout=3600,
)
terminal = Tool(name=TerminalTool.name, params={"terminal_type": "subprocess"})
agent = Agent(llm=llm, tools=[terminal, Tool(name=FileEditorTool.name)])
conversation = Conversation(agent, workspace=Path.cwd(), visualizer=None)
conversation.send_message(Path(os.environ["PLUTON_TASK_FILE"]).read_text())
conversation.run()
conversation.close()

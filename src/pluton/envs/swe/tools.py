"""Defines and executes the tools that a model can call in a repository."""

from pluton.core.messages import ToolCall
from pluton.envs.sandbox import Machine
from pluton.envs.sandboxed_episode import Tool, format_observation, truncate_middle

_PATH_PARAMETER = ("string", "Relative to the repository.")
TOOLS = (
    Tool(
        "shell",
        "Run a command in a new bash, in the repository. There is no network.",
        {"command": ("string", "The command.")},
    ),
    Tool(
        "view",
        "Show a file with line numbers, or list a folder.",
        {
            "path": _PATH_PARAMETER,
            "start": ("integer", "First line."),
            "end": ("integer", "Last line."),
        },
        optional=("start", "end"),
    ),
    Tool(
        "edit",
        "Replace text in a file. Without `old`, write the whole file.",
        {
            "path": _PATH_PARAMETER,
            "old": ("string", "Text that occurs exactly once."),
            "new": ("string", "What takes its place."),
        },
        optional=("old",),
    ),
    Tool("submit", "Hand in the repository as it stands, which ends the task."),
)


async def execute_tool(machine: Machine, call: ToolCall, max_bytes: int) -> str:
    """Executes a tool call. The output is truncated to about `max_bytes` bytes."""
    arguments = call.arguments
    if call.name == "shell":
        return format_observation(await machine.run(arguments["command"]), max_bytes)
    path = arguments["path"]
    if "\0" in path or not path.isprintable():
        return "Error: `path` has a character that cannot be printed."
    try:
        if call.name == "edit":
            return await _edit_file(machine, path, arguments.get("old", ""), arguments["new"])
        return await _view_file(
            machine, path, arguments.get("start", 1), arguments.get("end"), max_bytes
        )
    except OSError as error:
        return truncate_middle(f"Error: {path}: {error.strerror}.", max_bytes)


async def _view_file(
    machine: Machine, path: str, start: int, end: int | None, max_bytes: int
) -> str:
    try:
        content = await machine.read(path)
    except IsADirectoryError:
        listing = await machine.run('ls -Ap -- "${FOLDER:-.}"', variables={"FOLDER": path})
        return format_observation(listing, max_bytes)
    if b"\0" in content:
        return f"[A binary file of {len(content)} bytes]"
    lines = content.decode(errors="replace").replace("\r\n", "\n").removesuffix("\n").split("\n")
    last = len(lines) if end is None or end < 0 else min(end, len(lines))
    output_lines, size = list[str](), 0
    for number in range(max(start, 1), last + 1):
        line = f"{number}\t{truncate_middle(lines[number - 1], max_bytes)}"
        if output_lines and (size + len(line.encode())) > max_bytes:
            return "\n".join([*output_lines, f"[Lines {number} to {last} follow. Set `start`.]"])
        output_lines.append(line)
        size += len(line.encode()) + 1
    return "\n".join(output_lines) or f"[No such lines. The file has {len(lines)}.]"


async def _edit_file(machine: Machine, path: str, old: str, new: str) -> str:
    before, after = old.encode(errors="replace"), new.encode(errors="replace")
    if not old:
        await machine.write(path, after)
        return "The file was written."
    content = await machine.read(path)
    if content.count(b"\n") == content.count(b"\r\n") > 0:  # CRLF, which `view` does not show
        before, after = (t.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n") for t in (before, after))
    if (count := content.count(before)) != 1:
        return f"Error: `old` occurs {count} times. It must occur once, with the same spaces."
    await machine.write(path, content.replace(before, after))
    line = content.count(b"\n", 0, content.index(before)) + 1
    return f"The text at line {line} was replaced."

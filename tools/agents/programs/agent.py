"""A small coding agent, built with either library at its defaults. It runs in the clients' Python environment.

python agent.py openai-agents|pydantic-ai-slim REQUEST FOLLOW_UP
"""

import subprocess
import sys
from pathlib import Path


def read(path: str) -> str:
    """Returns a file's text."""
    return Path(path).read_text()


def size(path: str) -> int:
    """Returns a file's size in bytes."""
    return Path(path).stat().st_size


def edit(path: str, old: str, new: str) -> str:
    """Replaces text in a file."""
    Path(path).write_text(read(path).replace(old, new))
    return "Done."


def run(command: str) -> str:
    """Runs a shell command, and returns its output."""
    return subprocess.getoutput(command)


def with_openai_agents(request: str, follow_up: str) -> None:
    from agents import Agent, Runner, function_tool

    agent = Agent("coder", model="ling", tools=[function_tool(tool) for tool in (read, size, edit, run)])
    result = Runner.run_sync(agent, request)
    print(result.final_output)
    print(Runner.run_sync(agent, [*result.to_input_list(), {"role": "user", "content": follow_up}]).final_output)


def with_pydantic_ai(request: str, follow_up: str) -> None:
    from pydantic_ai import Agent

    agent = Agent("openai:ling", tools=[read, size, edit, run])
    result = agent.run_sync(request)
    print(result.output)
    print(agent.run_sync(follow_up, message_history=result.all_messages()).output)


if __name__ == "__main__":
    package, request, follow_up = sys.argv[1:]
    converse = with_openai_agents if package == "openai-agents" else with_pydantic_ai
    converse(request, follow_up)

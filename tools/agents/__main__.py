"""Leads real clients through a scripted task, and checks how much of each prompt the server reuses.

    python -m tools.agents --npm DIR [--venv DIR] [CLIENT ...]

It needs Linux. The clients and the server run in a network namespace that has only loopback, and each client gets an
empty environment and a home folder of its own. docs/agents.md says how to install them.
"""

import argparse
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import httpx2 as httpx

import ling_edge
from tools.agents import task
from tools.agents.clients import CLIENTS, Client

CONTEXT = 131_072
LEAST_REUSE = 0.95
PATIENCE = 900  # seconds
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "DISABLE_TELEMETRY": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
}


class Workspace:
    """A workspace is a home folder, a project and an environment that holds nothing of the user's."""

    def __init__(self, folder: Path, programs: list[Path]) -> None:
        self.home = folder / "home"
        self.project = folder / "project"
        self.home.mkdir(parents=True)
        task.prepare(self.project)
        path = os.pathsep.join([*map(str, programs), "/usr/local/bin", os.defpath])
        self._environment = {"HOME": str(self.home), "PATH": path} | _NO_TELEMETRY

    def shell(self, lines: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            ["sh", "-ec", lines],
            cwd=self.project,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            check=False,
        )


def enter_namespace() -> None:
    """Starts this program again with no network but loopback, unless it has no other already."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *sys.orig_argv])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def long_miniature(work: Path) -> Path:
    """Returns a copy of the miniature whose context holds an agent's prompt. Its own words no longer matter."""
    folder = shutil.copytree(ling_edge.MINIATURE, work / "miniature")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    return folder


@contextmanager
def server(work: Path, model: Path) -> Iterator[None]:
    """Serves on the default port, which the manual's settings name, and which is free in the namespace."""
    files = [work / "script.json", work / "record.jsonl", model]
    command = [sys.executable, "-m", "tools.agents.scripted_server", *files, "--device=cpu", f"--context={CONTEXT}"]
    environment = os.environ | {"LING_EDGE_CACHE": str(work / "cache"), "LING_EDGE_API_KEY": "any-key"}
    with (
        (work / "server.log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            while not is_ready():
                if process.poll() is not None:
                    sys.exit((work / "server.log").read_text())
                time.sleep(0.5)
            yield
        finally:
            process.terminate()


def is_ready() -> bool:
    with suppress(httpx.TransportError):
        return httpx.get("http://127.0.0.1:8080/health", trust_env=False).is_success
    return False


def run_agent(client: Client, workspace: Workspace, steps: list[task.Step], work: Path) -> list[str]:
    """Prints a line for each turn, and returns what went wrong."""
    (work / "script.json").write_text(json.dumps(steps))
    (work / "record.jsonl").write_text("")
    result = workspace.shell(client.command(workspace.home))
    turns = [json.loads(line) for line in (work / "record.jsonl").read_text().splitlines()]
    faults = []
    if result.returncode or task.ANSWER not in result.stdout or not task.is_done(workspace.project):
        faults.append(f"It did not finish the task.\n{result.stdout}{result.stderr}")
    if len(turns) != len(steps):
        faults.append(f"It took {len(turns)} turns rather than {len(steps)}.")
    if not all(turn["sound"] for turn in turns):
        faults.append("A tool's result did not reach the model, or the grammar forbids a scripted reply.")
    for number, (earlier, turn) in enumerate(pairwise(turns), 2):
        reuse = min(turn["cached"] / earlier["prompt"], 1)
        # A long system prompt hides a lost reply from that ratio, so those tokens are counted too.
        again = max(earlier["prompt"] + earlier["written"] - turn["cached"], 0)
        print(
            f"  turn {number}: {turn['cached']:,} of {turn['prompt']:,} tokens cached, {reuse:.1%} of the earlier "
            f"prompt ({earlier['prompt']:,}) reused, {again} tokens of it and of its reply read again"
        )
        if reuse < LEAST_REUSE or again:
            faults.append(f"Turn {number} read old tokens again.")
    return faults


def run_evaluation(client: Client, workspace: Workspace, model: Path) -> list[str]:
    """Runs the manual's command on a tiny task, with the miniature's tokenizer in place of Ling's."""
    rows = [{"start": f"{n}, {n + 1}, {n + 2},", "choices": [str(n + 3), str(n)]} for n in range(1, 5)]
    (workspace.project / "counting.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = client.command(workspace.home)
    command = command.replace("inclusionAI/Ling-3.0-flash", str(model)).replace("gsm8k", "toy_choice,toy_writing")
    result = workspace.shell(command)
    print(result.stdout)
    return [result.stderr] if result.returncode else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clients", nargs="*", choices=CLIENTS, help="claude, codex and opencode if none is named")
    parser.add_argument("--npm", type=Path, help="the prefix in which npm installed the agents")
    parser.add_argument("--venv", type=Path, help="the Python environment of the libraries and lm-eval")
    parser.add_argument("--template", type=Path, help="a chat template to use in place of the miniature's")
    parser.add_argument("--keep", action="store_true", help="keep the logs and the clients' folders")
    options = parser.parse_args()
    enter_namespace()
    folders = {options.npm: "node_modules/.bin", options.venv: "bin"}
    programs = [folder.absolute() / inner for folder, inner in folders.items() if folder]
    failed = False
    # Codex will not keep its helper programs under /tmp.
    with tempfile.TemporaryDirectory(prefix="ling-edge-agents-", dir="/var/tmp", delete=not options.keep) as name:
        work = Path(name)
        print(f"Working in {work}")
        model = long_miniature(work)
        if options.template:
            shutil.copyfile(options.template, model / "chat_template.jinja")
        if options.npm:  # the packages' install scripts start the agents, so they run in here too
            installer = Workspace(work / "npm", programs)
            result = installer.shell(f"npm rebuild --offline --prefix {shlex.quote(str(options.npm.absolute()))}")
            if result.returncode:
                sys.exit(result.stderr)
        with server(work, model):
            for key in options.clients or ["claude", "codex", "opencode"]:
                client = CLIENTS[key]
                workspace = Workspace(work / key, programs)
                print(key, workspace.shell(client.version).stdout.strip(), flush=True)
                if client.calls:
                    faults = run_agent(client, workspace, task.steps(client.calls(workspace.project)), work)
                else:
                    faults = run_evaluation(client, workspace, model)
                print("\n".join(f"  FAILED: {fault}" for fault in faults) or "  passed", flush=True)
                failed |= bool(faults)
    sys.exit(failed)


if __name__ == "__main__":
    main()

"""How each host is configured, started and logged in. All have the same methods, so one test fits them all."""

import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from tests.hosts.model import ChatCompletions, GenerateContent, Model, Responses
from tests.oauth.issuer import answering
from tests.support import NODE, until

MODULES = Path(__file__).parent / "node_modules"
PATIENCE = 240
"""Seconds. This only keeps a failure from hanging."""


class Host:
    """A host with an empty home folder. Its browser only writes down the address that it is given."""

    variables = {}

    def __init__(self, folder):
        self.home, self.project, self.opened = folder / "home", folder / "project", folder / "opened"
        self.servers = []
        for each in self.home, self.project, folder / "bin":
            each.mkdir()
        (browser := folder / "bin" / "xdg-open").write_text(f'#!/bin/sh\necho "$1" > "{self.opened}"\n')
        browser.chmod(0o755)
        path = os.pathsep.join([str(browser.parent), os.path.dirname(NODE), os.defpath])
        self.env = {"HOME": str(self.home), "TMPDIR": str(folder), "PATH": path, "BROWSER": str(browser)}
        self.env |= self.variables

    @asynccontextmanager
    async def running(self, *command, exit_codes=(0,), **options):
        """Start a program, and wait for its end after the block. Pytest captures what it prints."""
        assert not Path("/proc/net/route").read_text().splitlines()[1:], "a host must have no route to a network"
        process = await asyncio.create_subprocess_exec(*map(str, command), cwd=self.project, env=self.env, **options)
        try:
            async with asyncio.timeout(PATIENCE):
                yield process
                assert await process.wait() in exit_codes
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()

    async def install(self, name, target, *options):
        self.servers.append(name)
        async with self.running(sys.executable, "-m", "aifei", "install", target, "--name", name, *self.into, *options):
            pass

    async def log_in(self, server, browser):
        async with self.running(*self.login_command(server)) as process:
            await self.follow_login(process, browser)

    async def follow_login(self, process, browser):
        def is_open():
            return self.opened.exists() and self.opened.read_text().endswith("\n")

        await until(lambda: is_open() or process.returncode is not None, PATIENCE)
        response = await browser.log_in(self.opened.read_text().strip())
        if response.next and response.next.host == "localhost":  # By itself, it follows only to 127.0.0.1.
            await browser.open(response.next)


class Agent(Host):
    """A host with a model. Inside `session()`, the test makes the model's calls and sees what the model sees."""

    @asynccontextmanager
    async def session(self):
        self.model = Model(self.dialect)
        async with answering(self.model) as url, self.running(*self.chat_command(url)) as self.process:
            await self.next_request()
            yield
            self.model.turns.put_nowait(())

    async def next_request(self):
        await until(lambda: not self.model.requests.empty() or self.process.returncode is not None, PATIENCE)
        assert not self.model.requests.empty(), "the host ended early"
        self.request = self.model.requests.get_nowait()

    async def schema(self, server, tool):
        return self.dialect.tools(self.request)[self.name_of(server, tool)]

    async def call(self, server, tool, **arguments):
        assert self.name_of(server, tool) in self.dialect.tools(self.request)
        self.model.turns.put_nowait((self.name_of(server, tool), arguments))
        await self.next_request()
        return self.dialect.result(self.request)


class Codex(Agent):
    into, dialect = ("--into", "codex"), Responses
    variables = {"MODEL_KEY": "made-up"}
    mode = "exec", "--skip-git-repo-check", "Go."
    settings = (
        "check_for_update_on_startup=false",
        "analytics.enabled=false",
        "feedback.enabled=false",
        "features.plugins=false",
        "features.apps=false",
        "mcp_oauth_credentials_store='file'",
    )

    def name_of(self, server, tool):
        return f"mcp__{server}", tool

    def command(self, *settings):
        return [NODE, MODULES / ".bin" / "codex", *(f"--config={each}" for each in (*self.settings, *settings))]

    def chat_command(self, url):
        provider = f"{{name='scripted', base_url='{url}', wire_api='responses', env_key='MODEL_KEY'}}"
        # Without `required`, Codex starts without a server that is slow to list.
        each = "required=true", f"startup_timeout_sec={PATIENCE}", "default_tools_approval_mode='approve'"
        settings = [f"mcp_servers.{server}.{setting}" for server in self.servers for setting in each]
        settings += "model='scripted'", "model_provider='scripted'", f"model_providers.scripted={provider}"
        return [*self.command(*settings), *self.mode]

    def login_command(self, server):
        # By default its client id is a public URL, which the server would have to fetch.
        return [*self.command(), "mcp", "login", server, "--oauth-client-registration", "dcr"]


class CodexWithPerson(Codex):
    """Codex as an editor runs it, in JSON lines. The person says yes to each question, which is kept in `asked`."""

    mode = ("app-server",)

    @asynccontextmanager
    async def session(self):
        self.model, self.asked = Model(self.dialect), []
        pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
        async with answering(self.model) as url, self.running(*self.chat_command(url), **pipes) as self.process:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.take_a_turn())
                await self.next_request()
                yield
                self.model.turns.put_nowait(())

    def send(self, **message):
        self.process.stdin.write(json.dumps(message).encode() + b"\n")

    async def take_a_turn(self):
        self.send(id="hello", method="initialize", params={"clientInfo": {"name": "editor", "version": "1"}})
        async for line in self.process.stdout:
            match json.loads(line):
                case {"id": "hello", "result": _}:
                    self.send(method="initialized")
                    self.send(id="thread", method="thread/start", params={"approvalPolicy": "on-request"})
                case {"id": "thread", "result": {"thread": {"id": thread}}}:
                    prompt = [{"type": "text", "text": "Go."}]
                    self.send(id="turn", method="turn/start", params={"threadId": thread, "input": prompt})
                case {"id": id, "method": "mcpServer/elicitation/request", "params": question}:
                    self.asked.append(question)
                    fields = question["requestedSchema"]["properties"]
                    self.send(id=id, result={"action": "accept", "content": dict.fromkeys(fields, True)})
                case {"method": "turn/completed"}:
                    self.process.stdin.close()
                case {"error": error}:
                    raise AssertionError(error)


class Gemini(Agent):
    into, dialect = ("--into", "gemini"), GenerateContent
    variables = {"GEMINI_API_KEY": "made-up", "GEMINI_CLI_TRUST_WORKSPACE": "true", "GEMINI_CLI_NO_RELAUNCH": "true"}
    settings = {
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "privacy": {"usageStatisticsEnabled": False},
        "telemetry": {"enabled": False},
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
    }

    def __init__(self, folder):
        super().__init__(folder)
        (self.home / ".gemini").mkdir()
        (self.home / ".gemini" / "settings.json").write_text(json.dumps(self.settings))

    def name_of(self, server, tool):
        return f"mcp_{server}_{tool}"

    def chat_command(self, url):
        self.env["GOOGLE_GEMINI_BASE_URL"] = url
        return [NODE, MODULES / ".bin" / "gemini", "--model=gemini-2.5-flash", "--approval-mode=yolo", "--prompt=Go."]

    async def log_in(self, server, browser):
        """It has no command for this, but with `oauth.enabled` it asks at its start, on a terminal."""
        file = self.home / ".gemini" / "settings.json"
        settings = json.loads(file.read_text())
        settings["mcpServers"][server]["oauth"] = {"enabled": True}
        file.write_text(json.dumps(settings))
        keyboard, terminal = os.openpty()
        model = Model(self.dialect)
        model.turns.put_nowait(())
        with open(keyboard, "wb", buffering=0) as keys, open(terminal, "rb") as stdin:
            async with answering(model) as url, self.running(*self.chat_command(url), stdin=stdin) as process:
                keys.write(b"y\n")
                await self.follow_login(process, browser)


class Opencode(Agent):
    into, dialect = ("--into", "opencode"), ChatCompletions
    variables = {"npm_config_offline": "true"} | {
        f"OPENCODE_DISABLE_{what}": "true" for what in ("MODELS_FETCH", "AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    }

    @property
    def program(self):
        """The platform's own package, since only an install script would link it into `opencode-ai`."""
        return min(MODULES.glob("opencode-linux-*/bin/opencode"))

    def name_of(self, server, tool):
        return f"{server}_{tool}"

    def chat_command(self, url):
        options = {"baseURL": url, "apiKey": "made-up"}
        provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"model": {}}}
        settings = {"provider": {"scripted": provider}, "experimental": {"mcp_timeout": PATIENCE * 1000}}
        self.env["OPENCODE_CONFIG_CONTENT"] = json.dumps(settings)
        return [self.program, "run", "--model=scripted/model", "Go."]

    def login_command(self, server):
        return [self.program, "mcp", "auth", server]


class Inspector(Host):
    """It has no model and no file of its own: each request is one run, with a file in Claude Code's form."""

    into = "--into", "claude-code", "--file", "mcp.json"
    variables = {"MCP_INSPECTOR_SECRET_STORE": "file", "MCP_AUTO_OPEN_ENABLED": "true"}
    tool_failed = 5  # Its exit code after an error result, which it prints all the same.

    @asynccontextmanager
    async def session(self):
        yield

    def command(self, server, method, *options):
        program = [NODE, MODULES / ".bin" / "mcp-inspector", "--cli", "--connect-timeout", "0"]
        return [*program, "--config", "mcp.json", "--server", server, "--method", method, *options]

    async def request(self, *words):
        options = {"stdout": asyncio.subprocess.PIPE, "exit_codes": (0, self.tool_failed)}
        async with self.running(*self.command(*words), **options) as process:
            print(output := (await process.stdout.read()).decode())
        return json.loads(output)

    async def schema(self, server, tool):
        tools = (await self.request(server, "tools/list", "--strict"))["tools"]
        return next(each["inputSchema"] for each in tools if each["name"] == tool)

    async def call(self, server, tool, **arguments):
        result = await self.request(
            server, "tools/call", "--tool-name", tool, "--tool-args-json", json.dumps(arguments)
        )
        return "\n".join(block["text"] for block in result["content"])

    def login_command(self, server):
        return self.command(server, "tools/list")

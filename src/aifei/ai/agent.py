"""An agent: a model with instructions, tools and talents."""

from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from typing import Any, Generic, Unpack, cast, overload

from .. import concurrency
from ..options import read_options
from ..spelling import suggest
from . import tracing
from .approval import ApprovalRules, Approve, Approver, Decisions, NeedsApproval
from .asking import Asking
from .base import answering_model
from .budget import Budget, LimitOptions, Meter
from .calls import Calls
from .conversation import Conversation, OpenTurn
from .errors import AgentError, ModelError
from .events import Cut, Event, OutputSchema, OutputT, Reply, TurnOutputT
from .keeping import Keeping
from .messages import Message, Prompt, PromptLike
from .offers import TurnOffer, TurnOffers
from .output import Output
from .record import TurnRecord
from .selection import Selections
from .streaming import Events
from .subagents import AgentTool, TurnContext
from .talent import Talent
from .tools import MAX_MEDIA_BYTES, MAX_RESULT_CHARS, FunctionTool, Toolbox, ToolLike, ToolProvider, as_tool
from .turn import Turn, TurnRules
from .turn_options import AnyModel, AskOptions, TurnOptions, options_of_turn
from .window import Window

Attrs = Mapping[str, Any] | None


class Agent(Generic[OutputT]):
    """A model with instructions and tools. It holds no history, so one agent serves many conversations at once.

    Providers and talents are asked together. Once a provider has been late for a user, that user's turns wait only a
    tenth of `tools_timeout` for it, until it answers in time again. For this a user is known by `attrs`, if they hold
    only texts and integers. A call whose arguments have more than 100 levels counts as garbled.

    Args:
        model: A `ChatModel`, or any model of pydantic-ai.
        name: Names the agent in traces, and as a tool.
        description: Tells another agent what this one is for, when it is a tool.
        role: The first section of the system prompt.
        instruction: Text, or a plain or async function from the `Prompt` to text.
        tools: Functions, `FunctionTool`s and providers. An MCP client goes in a `Provider`.
        talents: Instructions and tools that join only the requests that they apply to.
        search: True or an embedder lets the model search its tools. None does so only if they are too many for it.
        server_instructions: Providers' instructions join the system prompt, quoted under their names, up to 8,000
            characters each.
        needs_approval: A function of the call and the prompt. If it is true, the call waits for approval.
        approve: A function of the tool and the arguments. Only True lets the call run.
        output_schema: A type, or a JSON Schema as a dict or text. The checked answer is `reply.output`, typed so.
        output_key: Also store the answer under this key of `conversation.state`.
        session_window_size: The most earlier messages to send, in whole turns.
        max_retries: The attempts at a request, and at an answer that fits the schema. It replaces the model's.
        retry_delay_ms: Replaces the model's.
        max_steps: The most model requests in a turn. Then it raises `AgentError`.
        tools_timeout: The seconds to wait for a provider's list.
        max_result_chars: A longer result is [kept](results.md#in-agents), and the model gets an outline.
        max_media_bytes: For one result's images and files. The rest become a note. Give 0 for a text-only model.
        limits: `budget` and `function_timeout`, as `LimitOptions` describes them.

    Raises:
        TypeError: The model, a tool, a talent or `search` is of the wrong kind.
    """

    def __init__(
        self,
        model: AnyModel,
        *,
        name: str | None = None,
        description: str | None = None,
        role: str | None = None,
        instruction: str | Callable[[Prompt], Any] | None = None,
        tools: Iterable[ToolLike | ToolProvider] = (),
        talents: Iterable[Talent] = (),
        search: Any = None,
        server_instructions: bool = True,
        output_key: str | None = None,
        output_schema: OutputSchema[OutputT] = None,
        max_retries: int | None = None,
        retry_delay_ms: float | None = None,
        session_window_size: int | None = None,
        needs_approval: NeedsApproval | None = None,
        approve: Approver | None = None,
        max_steps: int = 25,
        tools_timeout: float = 10,
        max_result_chars: int = MAX_RESULT_CHARS,
        max_media_bytes: int = MAX_MEDIA_BYTES,
        **limits: Unpack[LimitOptions],
    ) -> None:
        self.model = answering_model(model)
        given = read_options(LimitOptions, limits)
        self.budget: Budget | None = given.get("budget")
        self.function_timeout: float | None = given.get("function_timeout")
        if needs_approval is not None and not callable(needs_approval):
            raise TypeError("`needs_approval` is a function of the call and the prompt.")
        if approve is not None and not callable(approve):
            raise TypeError("`approve` is a function of the tool and its arguments.")
        self.name, self.description, self.role, self.instruction = name, description, role, instruction
        self.needs_approval, self.approve = needs_approval, approve
        self.tools, self.providers = _split(tools, self.function_timeout)
        self.talents = list(talents)
        if not all(isinstance(talent, Talent) for talent in self.talents):
            raise TypeError("`talents` holds Talents, such as aifei.bridge.SkillTalent(folder) or a RemoteTalent.")
        self.output_key, self._output = output_key, Output(output_schema) if output_schema else None
        self.max_retries, self.retry_delay_ms = max_retries, retry_delay_ms
        self.session_window_size, self.max_steps, self.tools_timeout = session_window_size, max_steps, tools_timeout
        self.max_result_chars, self.max_media_bytes = max_result_chars, max_media_bytes
        self.server_instructions = server_instructions
        self._offers, self._selections = TurnOffers(), Selections(search)

    def as_tool(self, *, name: str | None = None, description: str | None = None) -> FunctionTool:
        """Return this agent as a tool for another. Each call is a new conversation, with the outer turn's `attrs`.

        Usage, events and pending calls pass up. Cancellation, the budget and the rules for approval pass down.

        Raises ValueError if neither the agent nor the tool has a name.

        The tool takes a `prompt`. Inner text is the outer call's `ToolProgress`. An inner turn that exceeds its own
        budget gives an error result, and so does one that pauses outside any turn, as under `tool_specs`.
        """
        if not (name := name or self.name):
            raise ValueError("An agent needs a name to be a tool: give `name` to Agent or to as_tool.")
        words = description or self.description or f"Give a task to the agent {name}. {self.role or ''}".strip()
        return AgentTool.of(self._traced, name, words)

    @overload
    async def ask(self, prompt: PromptLike, **options: Unpack[AskOptions]) -> Reply[OutputT]: ...

    @overload
    async def ask(
        self, prompt: PromptLike, *, output_schema: OutputSchema[TurnOutputT], **options: Unpack[AskOptions]
    ) -> Reply[TurnOutputT]: ...

    async def ask(
        self,
        prompt: PromptLike,
        *,
        conversation: Conversation | None = None,
        attrs: Attrs = None,
        output_schema: Any = None,
        **options: Unpack[TurnOptions],
    ) -> Reply:
        """Take one turn. `attrs` reach talents, providers, tools and `needs_approval`, and never the model.

        Raises ModelError if no model answers, and AgentError if the turn reaches no usable answer.
        """
        given = {**options, "output_schema": output_schema}
        return await self._traced(conversation, Prompt.of(prompt, attrs), None, given, TurnContext(Events()))

    @overload
    def ask_sync(self, prompt: PromptLike, **options: Unpack[AskOptions]) -> Reply[OutputT]: ...

    @overload
    def ask_sync(
        self, prompt: PromptLike, *, output_schema: OutputSchema[TurnOutputT], **options: Unpack[AskOptions]
    ) -> Reply[TurnOutputT]: ...

    def ask_sync(
        self,
        prompt: PromptLike,
        *,
        conversation: Conversation | None = None,
        attrs: Attrs = None,
        output_schema: Any = None,
        **options: Unpack[TurnOptions],
    ) -> Reply:
        """Do as `ask` does, and block until it is done."""
        return concurrency.run_blocking(
            self.ask(prompt, conversation=conversation, attrs=attrs, output_schema=output_schema, **options)
        )

    def stream(
        self,
        prompt: PromptLike,
        *,
        conversation: Conversation | None = None,
        attrs: Attrs = None,
        output_schema: Any = None,
        **options: Unpack[TurnOptions],
    ) -> AsyncGenerator[Event, None]:
        """Do as `ask` does, and yield the turn's events. The `Reply` comes last."""
        start, given = Prompt.of(prompt, attrs), {**options, "output_schema": output_schema}
        return Events.of(lambda events: self._traced(conversation, start, None, given, TurnContext(events)))

    async def resume(
        self,
        conversation: Conversation,
        decisions: Decisions | None = None,
        *,
        attrs: Attrs = None,
        output_schema: Any = None,
        **options: Unpack[TurnOptions],
    ) -> Reply[OutputT]:
        """Go on with a turn that waits for approval or was interrupted. No call that was started runs again.

        `decisions` maps the id of a pending call to True, to an `Approve`, to False, or to the reason for refusing it.
        A call without a decision stays pending. `attrs`, `model` and `tools` are never stored, so give them again.

        Raises AgentError if there is no such turn or pending call, and otherwise what `ask` raises.

        If you `ask` something new in place of resuming an interrupted turn, the model sees its calls, and the first and
        last 1,000 characters of each result. An earlier turn that is still running keeps its place in the history. If
        the type of an `output_schema` cannot be found again and is not given, `reply.output` is plain data.
        """
        prompt, given = Prompt(attrs=attrs or {}), {**options, "output_schema": output_schema}
        return await self._traced(conversation, prompt, decisions or {}, given, TurnContext(Events()))

    def resume_sync(
        self,
        conversation: Conversation,
        decisions: Decisions | None = None,
        *,
        attrs: Attrs = None,
        output_schema: Any = None,
        **options: Unpack[TurnOptions],
    ) -> Reply[OutputT]:
        """Do as `resume` does, and block until it is done."""
        return concurrency.run_blocking(
            self.resume(conversation, decisions, attrs=attrs, output_schema=output_schema, **options)
        )

    def resume_stream(
        self,
        conversation: Conversation,
        decisions: Decisions | None = None,
        *,
        attrs: Attrs = None,
        output_schema: Any = None,
        **options: Unpack[TurnOptions],
    ) -> AsyncGenerator[Event, None]:
        """Do as `resume` does, and yield the turn's events. The `Reply` comes last."""
        prompt, given = Prompt(attrs=attrs or {}), {**options, "output_schema": output_schema}
        return Events.of(lambda events: self._traced(conversation, prompt, decisions or {}, given, TurnContext(events)))

    async def _traced(
        self,
        conversation: Conversation | None,
        prompt: Prompt,
        decisions: Decisions | None,
        options: Mapping[str, Any],
        context: TurnContext,
    ) -> Reply:
        options = {**options, "model": answering_model(options["model"])} if options.get("model") else options
        about = tracing.about(options.get("model") or self.model) | {"gen_ai.agent.name": self.name}
        with tracing.span("invoke_agent", self.name, about) as span:
            reply = await self._take_turn(prompt, options, context, conversation=conversation, decisions=decisions)
            span.count(reply.usage)
        return reply

    async def _take_turn(
        self,
        prompt: Prompt,
        options: Mapping[str, Any],
        context: TurnContext,
        *,
        conversation: Conversation | None = None,
        decisions: Decisions | None = None,
        run_tools: bool = True,
    ) -> Reply:
        """Put a turn together and take it. With `decisions` it is the conversation's open turn.

        `ask`, `stream`, `resume` and `ChatModel` all come here. Without `run_tools`, calls are left to the caller.
        """
        if not isinstance(conversation, Conversation | None):
            raise TypeError(f"`conversation` is a Conversation(), not a {type(conversation).__name__}.")
        conversation = conversation or Conversation()
        open_turn = OpenTurn() if decisions is None else _turn_to_resume(conversation, decisions)
        options, events = options_of_turn(options, open_turn), context.events
        model, tool_choice = options.pop("model", self.model), options.pop("tool_choice", None)
        output = options.pop("output", None) or (
            Output.restored(open_turn.output) if open_turn.output else self._output
        )
        own_tools = options.pop("tools", None)
        tools = (self.tools, self.providers) if own_tools is None else _split(own_tools, self.function_timeout)
        record = TurnRecord(conversation, prompt if decisions is None else None, open_turn)
        prompt = prompt if decisions is None else Prompt(record.prompt, prompt.attrs)
        meter = Meter(open_turn.budget or self.budget or Budget(), open_turn.spent, context.meter)
        asking = Asking(model, self.max_retries, self.retry_delay_ms, meter)
        rules = ApprovalRules(self.approve, self.needs_approval, prompt, context.rules)

        with record.running():
            offer = await self._gather(prompt, output, *tools)
            events.failures.extend(offer.failures)
            await events.send(*offer.failures)
            selection = self._selections.of(offer.tools, asking.models)
            sizes = self.max_result_chars, self.max_media_bytes
            keeping = Keeping(conversation, selection, asking.models, *sizes, run_tools)
            keeping.begin()
            system = Message("system", "\n\n".join(filter(None, offer.sections)))
            misses = self.max_retries or model.max_retries
            turn = Turn(
                record,
                Window(system, record.history, self.session_window_size, keeping.reader),
                offer,
                asking,
                keeping,
                Calls(selection, prompt, events, rules, meter, open_turn.delegated),
                TurnRules(
                    options, _offered_choice(tool_choice, selection.toolbox), output, self.max_steps, misses, run_tools
                ),
            )
            try:
                reply = await turn.run(decisions)
            except (ModelError, AgentError) as error:
                error.usage = meter.usage
                raise
            record.write(finished=not reply.pending)

        if self.output_key and not reply.pending:
            conversation.state[self.output_key] = reply.output if output else reply.text
        reply.usage, reply.messages, reply.failures = meter.usage, record.new_messages, list(events.failures)
        reply.cut, reply.model = asking.cut if asking.cut != Cut() else None, asking.models[0].model
        return reply

    async def _gather(
        self, prompt: Prompt, output: Output | None, tools: list[FunctionTool], providers: list[ToolProvider]
    ) -> TurnOffer:
        instruction = self.instruction
        text = await concurrency.call(instruction, prompt) if callable(instruction) else instruction
        sources: list[ToolProvider | Talent] = [*providers, *(talent for talent in self.talents if talent.enabled)]
        offer = await self._offers.gather(sources, prompt, self.tools_timeout, self.server_instructions)
        role = f"# Your role\n{self.role}" if self.role else ""
        offer.sections = [role, text or "", *offer.sections, output.instruction if output else ""]
        offer.tools = [*tools, *offer.tools]
        return offer


def _split(
    tools: Iterable[ToolLike | ToolProvider], timeout: float | None
) -> tuple[list[FunctionTool], list[ToolProvider]]:
    """Return the tools and the providers among these. Functions get the timeout."""
    given = list(tools)
    if any(isinstance(tool, Talent) for tool in given):
        raise TypeError("A talent belongs in `talents`: as a tool provider it would skip its rule for applying.")
    if any(isinstance(tool, Agent) for tool in given):
        raise TypeError("An agent is a tool as `agent.as_tool()`.")
    providers = [tool for tool in given if isinstance(tool, ToolProvider) and callable(tool.tools)]
    return [as_tool(cast(ToolLike, tool), timeout) for tool in given if tool not in providers], providers


def _turn_to_resume(conversation: Conversation, decisions: Decisions) -> OpenTurn:
    if conversation.open_turn is None:
        raise AgentError("This conversation has no turn to resume: none waits for approval, and none was interrupted.")
    if not isinstance(decisions, Mapping):
        raise TypeError("`decisions` maps the id of each pending call to a decision, such as {call.id: True}.")
    pending = {call.id for call in conversation.pending}
    for call_id, decision in decisions.items():
        if call_id not in pending:
            raise AgentError(f"No call with the id {call_id!r} is pending. It may have been decided already.")
        if not isinstance(decision, bool | str | Approve):
            raise TypeError(f"A decision is an Approve, True, False or the reason for a refusal, not {decision!r}.")
    return conversation.open_turn


def _offered_choice(choice: str | None, toolbox: Toolbox) -> str | None:
    """Return a `tool_choice` with its tool under the name that the model sees. Raises AgentError if there is none."""
    if choice == "required" and not toolbox.named:
        raise AgentError("tool_choice is 'required', but this turn has no tools.")
    if choice is None or choice in ("auto", "none", "required") or choice in toolbox.named:
        return choice
    for offered, tool in toolbox.named.items():
        if tool.name == choice:
            return offered
    raise AgentError(f"tool_choice names no tool of this turn: {choice!r}; {suggest(str(choice), toolbox.named)}")

"""One turn: the loop of model requests and tool calls."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .approval import Decisions, allows
from .asking import Asking
from .base import AnsweringModel
from .calls import Calls
from .conversation import unanswered
from .errors import AgentError
from .events import Cut, Reply
from .keeping import Keeping
from .messages import Message, ToolCall, ToolResult
from .offers import TurnOffer
from .output import Output
from .record import TurnRecord
from .request import ModelAnswer, Request
from .subagents import AgentTool
from .window import Window


@dataclass(frozen=True)
class TurnRules:
    """How one turn is to be taken. Without `run_tools`, the model's calls are left to the caller."""

    options: Mapping[str, Any]
    tool_choice: str | None
    output: Output | None
    max_steps: int
    max_misses: int
    run_tools: bool


@dataclass
class Turn:
    """Asks the model and runs its calls, until there is an answer or a call has to wait for a person."""

    record: TurnRecord
    window: Window
    offer: TurnOffer
    asking: Asking
    keeping: Keeping
    calls: Calls
    rules: TurnRules
    # Answers that missed the schema, and our complaints. The model gets them, but the conversation does not.
    _repairs: list[Message] = field(default_factory=list)

    async def run(self, decisions: Decisions | None) -> Reply:
        """Take the turn. With `decisions`, first settle the calls that were left open."""
        if decisions is not None and (reply := await self._settle(decisions, "")):
            return reply
        misses = 0
        for step in range(1, self.rules.max_steps + 1):
            build = functools.partial(self._request, self.rules.tool_choice if step == 1 else None)
            answer = await self.asking.answer(build, self.rules.options.get("max_tokens"))
            message, output = answer.message, None
            if self.rules.output and not (message.tool_calls or answer.paused):
                try:
                    output = self.rules.output.parse(message.text)
                except ValueError as error:
                    misses += 1
                    self._repair(answer, error, misses, self.rules.output)
                    continue
            self._repairs = []
            await self.calls.events.send(*([message.text] if self.rules.output and message.text else []))
            if not answer.paused and not (message.tool_calls and self.rules.run_tools):
                self.record.added.append(message)
                left = [self._live(call) for call in message.tool_calls]
                return Reply(message.text, tool_calls=left, finish_reason=answer.finish_reason, output=output)
            if step == self.rules.max_steps:
                raise AgentError(f"The model was still calling tools after max_steps={step} requests.")
            self.record.added.append(message)
            if reply := await self._settle({}, message.text):
                return reply
        raise AgentError(f"The model gave no usable answer in max_steps={self.rules.max_steps} requests.")

    def _request(self, tool_choice: str | None, model: AnsweringModel, room: int | None) -> tuple[Request, Cut]:
        selection, events = self.calls.selection, self.calls.events
        current = [*self.record.prompt, *self.record.added, *self._repairs]
        everything = [*self.record.history, *current]
        wanted = tool_choice if tool_choice in selection.toolbox.named else None
        offered = selection.offered(everything, self.offer.pinned, wanted, model)
        messages, cut = self.window.fit(current, room and room - offered.tokens)
        if self.keeping.reader and not selection.reader_name and (cut.shortened_results or self.window.cuts_history):
            self.keeping.offer_reader()
            return self._request(tool_choice, model, room)  # One more tool leaves less room.
        request = Request(
            messages,
            offered,
            selection.toolbox,
            {**model.options, **self.rules.options},
            tool_choice,
            self.rules.output.schema if self.rules.output else None,
            bool(self._repairs),
            {call.id for message in everything for call in message.tool_calls},
            events.post if events.streaming else None,
        )
        return request, cut

    def _repair(self, answer: ModelAnswer, error: ValueError, misses: int, output: Output) -> None:
        if answer.finish_reason == "content_filter":
            raise AgentError(f"The model refused to answer. {answer.message.text}".strip()) from None
        if misses >= self.rules.max_misses:
            cause = " It was cut off by a limit on tokens." if answer.finish_reason == "length" else ""
            raise AgentError(f"The answer does not fit the output schema: {error}.{cause}") from None
        self._repairs += [answer.message, Message("user", output.complaint(error))]

    def _live(self, stored: ToolCall) -> ToolCall:
        """Return a stored call with its tool. One that was shown to a person can only get the tool that was shown."""
        named = self.calls.selection.toolbox.named
        tool = named.get(stored.name)
        if shown := self.record.open_turn.waiting.get(stored.id):
            tool = next((each for each in (tool, *named.values()) if each and (each.source, each.name) == shown), None)
        return replace(stored._detached(), tool=tool)

    async def _settle(self, decisions: Decisions, text: str) -> Reply | None:
        """Run the open calls that may run. Return a reply if the turn stops here."""
        waiting = self.record.open_turn.waiting
        calls = [self._live(call) for call in unanswered(self.record.added, self.record.open_turn.delegated)]
        if not calls:
            return None
        self._require_tools(calls, decisions)
        for call in calls:
            if call.id not in waiting and call.tool and await self.calls.must_wait(call):
                waiting[call.id] = call.tool.source, call.tool.name
        decided = {*decisions, *self.record.open_turn.delegated}  # An agent that has begun was allowed to.
        pending = [call for call in calls if call.id in waiting and call.id not in decided]
        record = functools.partial(self.record.set_results, self.keeping)
        outcomes = await self.calls.run([call for call in calls if call not in pending], decisions, record)
        self.record.open_turn.waiting = {call.id: waiting[call.id] for call in pending}
        pending += [call for outcome in outcomes if isinstance(outcome, list) for call in outcome]
        if pending:
            return Reply(text, finish_reason="tool_call", pending=pending)
        if reply := self._direct_reply([outcome for outcome in outcomes if isinstance(outcome, ToolResult)]):
            # The result itself is not repeated here, because a model trusts its own words more than a tool's.
            self.record.added.append(Message("assistant", "[The result went to the user as it is.]"))
            self.calls.events.post(reply.text)
        return reply

    def _require_tools(self, calls: Sequence[ToolCall], decisions: Decisions) -> None:
        """Raise AgentError, and so keep the turn as it is, if a call that has to go on lacks its tool."""
        for call in calls:
            if call.id in self.record.open_turn.delegated and not isinstance(call.tool, AgentTool):
                raise AgentError(f"The turn has called the agent {call.name!r}, which is not among its tools now.")
            if self.offer.failures and call.tool is None and allows(decisions.get(call.id)):
                raise AgentError(f"An approved tool cannot be reached now: {self.offer.failures[0].source} has failed.")

    def _direct_reply(self, results: Sequence[ToolResult]) -> Reply | None:
        """Return the results as the answer, if all came from `return_direct` tools, succeeded, and fit the schema."""
        step = next(message for message in reversed(self.record.added) if message.tool_calls)
        if not all((tool := self._live(call).tool) and tool.return_direct for call in step.tool_calls):
            return None
        recorded = self.record.added[-len(step.tool_calls) :]
        if any(message.is_error for message in recorded):
            return None
        whole = {result.call.id: result.text for result in results if result.call}
        text = "\n".join(whole.get(each.call.id, each.text) for each in recorded if each.call)
        try:
            return Reply(text, finish_reason="stop", output=self.rules.output and self.rules.output.parse(text))
        except ValueError:
            return None

"""The request state of a handler that may be replayed. It holds the answers so far, so the server keeps nothing."""

import binascii
import contextlib
import os
import time
from typing import Any

import msgspec

from ..limits import Limits
from ..state.cluster import Cluster
from .call import Call, bad_state, binding

_Sealed = tuple[float, dict[str, Any], dict[str, str], list[str]]


def is_signed(state: str) -> bool:
    """Tell a signed state, which has three parts, from the state of a parked call."""
    return state.count(".") >= 2


class Replay:
    """Signs and checks request states. Without a secret of the user's, only this worker can read its own."""

    def __init__(self, cluster: Cluster, server_name: str, limits: Limits) -> None:
        self._cluster, self._server_name, self._limits = cluster, server_name, limits
        self.workers_secret: str | None = None  # That of one run of several workers. Nothing is stored under it.
        self.sign_with(None)

    def sign_with(self, secret: str | bytes | None) -> None:
        """Use a secret that all workers share, or with None that of this run, or else a random one."""
        secret = secret or self.workers_secret
        self.shared = bool(secret)
        self._secret = (secret.encode() if isinstance(secret, str) else secret) or os.urandom(32)

    def seal(self, call: Call) -> str:
        """Return a state with the answers that the call has used, and digests of the questions that it has shown."""
        answers = {key: answer for key, answer in call.answers.items() if key in call.asked}
        shown = {key: digest for key, digest in call.shown.items() if key in call.asked}
        reader = "any" if self.shared else self._cluster.id
        body = msgspec.json.encode((time.time() + self._limits.answer_timeout, answers, shown, list(call.questions)))
        text = f"{reader}.{binascii.b2a_base64(body, newline=False).decode()}"
        return f"{text}.{self._signature(text, call)}"

    def unseal(self, state: str, call: Call, responses: dict[str, Any]) -> None:
        """Give a call the answers in a state, and the responses to the questions that were sent with that state.

        Raises `RpcError` if the state is forged, expired or another call's.
        """
        import hmac

        text, _, signature = state.rpartition(".")
        if hmac.compare_digest(signature.encode(), self._signature(text, call).encode()):
            body = binascii.a2b_base64(text.partition(".")[2])
            with contextlib.suppress(msgspec.ValidationError):  # A worker of another release has signed it.
                expires, answers, shown, sent = msgspec.json.decode(body, type=_Sealed)
                if time.time() < expires:
                    call.answers = {key: responses[key] for key in sent if key in responses} | answers
                    call.shown = shown
                    return
        raise bad_state()

    def _signature(self, text: str, call: Call) -> str:
        import hmac

        signed = f"{self._server_name}\n{binding(call.exchange, call.first_params)}\n{text}"
        return hmac.new(self._secret, signed.encode(), "sha256").hexdigest()

"""Crossings between async code, plain functions, threads and event loops."""

from .calling import call, call_in, is_async, must_be_awaited, resolve, runs_on
from .loops import as_caller, background_loop, caller_loop, is_usable, new_loop, run_blocking, run_on
from .pool import Threads, ThreadsBusy, in_thread, threads, waiting
from .shares import Account, FairQueue, Shares, current_user, user_of
from .tasks import backoff, call_on, running_loop, settle, spawn
from .timer import TICK, CoarseTimer

__all__ = [
    "TICK",
    "Account",
    "CoarseTimer",
    "FairQueue",
    "Shares",
    "Threads",
    "ThreadsBusy",
    "as_caller",
    "background_loop",
    "backoff",
    "call",
    "call_in",
    "call_on",
    "caller_loop",
    "current_user",
    "in_thread",
    "is_async",
    "is_usable",
    "must_be_awaited",
    "new_loop",
    "resolve",
    "run_blocking",
    "run_on",
    "running_loop",
    "runs_on",
    "settle",
    "spawn",
    "threads",
    "user_of",
    "waiting",
]

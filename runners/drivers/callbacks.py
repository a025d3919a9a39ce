"""Lets a compiled loop on the CPU ask Python for each step of the environments.

XLA calls back on the caller's thread, or after a larger update on one of its own. Gymnasium's own
simulators can be stepped on either. Any other may be bound to its thread, so on another the loop
returns, and is called again. If that happens at every step, the callback instead hands each step to
the environment's thread, and waits. It waits only briefly, since an environment that calls JAX may
need the very thread that is waiting. The loop then returns too.
"""

import contextlib
import contextvars
import ctypes
import functools
import itertools
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from agents.components import control
from replay_memory.records import Tree
from runners.support import signals

# Takes the words of the actions. Returns those of the step that they led to, or None from the
# chunk's end on. It keeps what the environments raise.
Answer = Callable[[Tree], Tree]
# Takes a step's words, runs the loop from there, and returns the words of its last actions.
Call = Callable[[Tree], Tree]
# This word of a step names who answers for the next. With 0 there is no step, and the loop ends.
SERVER = 0

_SECONDS_TO_WAIT = 0.01
# After so many late steps in a row, the rest of a chunk does not wait.
_MOST_LATE_STEPS = 2
_MOST_FRUITLESS_CALLS = 2
_C = ctypes.PyDLL("ucrtbase" if sys.platform == "win32" else None)
_FLOAT_SETTINGS_BYTES = 64  # More than C's `fenv_t` takes.
_answers: dict[int, Answer] = {}
_relays: dict[int, "_Relay"] = {}  # By the thread that serves.
_numbers = itertools.count()


class _ThisThread(threading.local):
    is_kept = False


_this_thread = _ThisThread()


def next_step(step: jax.Array, actions: jax.Array) -> jax.Array:
    """In compiled code, returns the words of the step that follows this one."""
    return jnp.asarray(buffer_callback(_call_back, step)(jnp.append(step[SERVER], actions)))


def call_pure(function: Callable[..., Tree], result: jax.ShapeDtypeStruct, *inputs: Tree) -> Tree:
    """Is `jax.pure_callback` for NumPy's arrays, and many times as quick on a CPU.

    While the thread that traces it serves a loop, that thread calls `function`.
    """
    owner = threading.get_ident()

    def on_copies(*arrays: Tree) -> Tree:
        copies = jax.tree.map(lambda leaf: np.asarray(leaf).copy(), arrays)
        return np.asarray(function(*copies), result.dtype)

    def into(context: object, output: Any, *buffers: Tree) -> None:
        _keep_this_thread()
        relay, call = _relays.get(owner), functools.partial(on_copies, *buffers)
        np.asarray(output)[...] = (relay.delegate(call) if relay else call()).reshape(result.shape)

    if control.on_accelerator():
        return jax.pure_callback(on_copies, result, *inputs, vmap_method="sequential")
    return buffer_callback(into, result, vmap_method="sequential")(*inputs)


def _keep_this_thread() -> None:
    """Otherwise Python builds a state for XLA's thread at each call, which costs a cheap step."""
    if not _this_thread.is_kept:
        ctypes.pythonapi.PyGILState_Ensure()
        _this_thread.is_kept = True


def _call_back(context: object, step: Any, request: Any) -> None:
    _keep_this_thread()
    words, step = request.__array__(), step.__array__()
    if (answered := _answers[server := words.item(0)](words[1:])) is None:
        step[SERVER] = 0
    else:
        step[:] = answered
        step[SERVER] = server


def serve(call: Call, answer: Answer, actions: Tree, on_any_thread: bool, delegates: bool) -> None:
    """Takes steps until `answer` has no more. With `delegates`, the loop holds a `call_pure`."""
    step = answer(actions)
    if not (on_any_thread or delegates):
        step = _serve_inside_calls(call, answer, step)
    if step is not None:
        _serve_beside_calls(call, answer, step, on_any_thread)


def _serve_inside_calls(call: Call, answer: Answer, step: Tree) -> Tree:
    """Returns the next step once XLA keeps leaving this thread, since each time costs a call."""
    thread, inside, fruitless_calls = threading.get_ident(), _with_subnormals(answer), 0

    def if_on_this_thread(actions: Tree) -> Tree:
        nonlocal fruitless_calls
        if threading.get_ident() != thread:
            fruitless_calls += 1
            return None
        fruitless_calls = 0
        return inside(actions)

    with _registered(if_on_this_thread) as server, signals.raised_through_native_code():
        while step is not None and fruitless_calls <= _MOST_FRUITLESS_CALLS:
            step = answer(np.asarray(call(_addressed(step, server))))
    return step


def _serve_beside_calls(call: Call, answer: Answer, step: Tree, on_any_thread: bool) -> None:
    """Another thread makes the calls, so this one stays free for steps and for signals."""
    relay = _relays[threading.get_ident()] = _Relay(answer)
    with (
        _registered(_with_subnormals(answer) if on_any_thread else relay.ask) as server,
        futures.ThreadPoolExecutor(1) as helper,
    ):
        try:
            while step is not None:
                words = _addressed(step, server)
                running = helper.submit(contextvars.copy_context().run, call, words)
                step = relay.serve_until_done(running)
        finally:
            _answers[server] = lambda _: None
            _relays.pop(threading.get_ident(), None)
            relay.is_closed = True


def _addressed(step: Tree, server: int) -> Tree:
    words = step.copy()
    words[SERVER] = server
    return words


def _with_subnormals(answer: Answer) -> Answer:
    """In a callback the processor rounds the tiniest floats to zero, which would alter a step."""
    ours, xlas = (ctypes.create_string_buffer(_FLOAT_SETTINGS_BYTES) for _ in range(2))
    _C.fegetenv(ours)

    def in_callback(actions: Tree) -> Tree:
        _C.fegetenv(xlas)
        _C.fesetenv(ours)
        try:
            return answer(actions)
        finally:
            _C.fesetenv(xlas)

    return in_callback


class _Relay:
    def __init__(self, answer: Answer) -> None:
        self._answer, self._late_steps, self.is_closed = answer, 0, False
        self._requests, self._steps = queue.SimpleQueue[Tree](), queue.SimpleQueue[Tree]()

    def ask(self, actions: Tree) -> Tree:
        """Is called on XLA's thread."""
        if self._late_steps >= _MOST_LATE_STEPS:
            return None
        self._requests.put(actions.copy())
        try:
            step = self._steps.get(timeout=_SECONDS_TO_WAIT)
        except queue.Empty:
            self._late_steps += 1
            return None
        self._late_steps = 0
        return step

    def delegate(self, call: Callable[[], Tree]) -> Tree:
        """Is called on XLA's thread, and returns what `call` does on the serving one."""
        outcomes = queue.SimpleQueue[tuple[Tree, Exception | None]]()

        def errand() -> None:
            try:
                outcomes.put((call(), None))
            except Exception as error:
                outcomes.put((None, error))

        self._requests.put(errand)
        while not self.is_closed:
            with contextlib.suppress(queue.Empty):
                result, error = outcomes.get(timeout=_SECONDS_TO_WAIT)
                break
        else:
            raise RuntimeError("The run was interrupted.")
        if error:
            raise error
        return result

    def serve_until_done(self, running: futures.Future[Tree]) -> Tree:
        """Returns the step after the loop's last."""
        running.add_done_callback(lambda _: self._requests.put(None))
        while (request := self._requests.get()) is not None:
            request() if callable(request) else self._steps.put(self._answer(request))
        actions = running.result()
        return self._answer(np.asarray(actions)) if self._steps.empty() else self._steps.get()


@contextlib.contextmanager
def _registered(answer: Answer) -> Iterator[int]:
    server = next(_numbers) % (2**32 - 1) + 1
    _answers[server] = answer
    try:
        yield server
    finally:
        del _answers[server]

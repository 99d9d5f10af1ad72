"""The object that `parallelize` and `from_pretrained` return."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor, nn

from shardwise.backends.streams import on_this_stream
from shardwise.base.errors import Error
from shardwise.control import closing
from shardwise.control.inference import infer
from shardwise.control.models import Attached
from shardwise.control.recording import reporting, tracing
from shardwise.planner.plan import Plan

if TYPE_CHECKING:
    from shardwise.serve.request import Completion


class Parallel:
    """A model on its devices. Call it as you would the model; calls from several threads take turns."""

    def __init__(self, attached: Attached, model: nn.Module) -> None:
        self.model, self._attached, self._controller = model, attached, attached.controller
        self._coordinator = attached.controller.coordinator
        self._running = threading.RLock()
        self._is_generating = False
        self._background = ThreadPoolExecutor(1, "submitted")
        self._submitted: Future[Any] | None = None

    @property
    def plan(self) -> Plan:
        """The plan of the latest call."""
        plan = self._attached.latest_plan()
        if plan is None:
            raise Error("there is no plan before the first call; call the model, or use `sw.plan`")
        return plan

    @property
    def config(self) -> Any:
        """The `config` of a Hugging Face model."""
        return self.model.config

    @property
    def generation_config(self) -> Any:
        """The defaults of `generate`."""
        return self.model.generation_config

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """What `model(*args, **kwargs)` returns under `torch.no_grad()`."""
        return self._run_function(None, *args, **kwargs)

    def _run_function(self, function: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
        """Record a function that calls the model as one call. Without one, the model is called."""
        with self._calling("the model"):
            if self._is_generating:
                raise Error("the model was called from the streamer of `generate`; call it afterwards")
            return infer(self._attached, self.model, args, kwargs, at_once=True, function=function)()

    def submit(self, /, *args: Any, **kwargs: Any) -> "Future[Any]":
        """Start the call and return its future. Calls run in order, and the arguments may be reused at once."""
        self._controller.check_open()
        try:
            with self._calling("submit", waits=self._coordinator.size > 1):
                finish = infer(self._attached, self.model, args, kwargs, at_once=False)
        except Error as error:
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed
        future = self._submitted = self._background.submit(
            on_this_stream(self._coordinator.together()(finish))
        )
        return future

    def generate(self, inputs: Tensor | None = None, **arguments: Any) -> Tensor:
        """As `model.generate`, and it takes a `seed` too."""
        from shardwise.serve.generate import generate

        with self._generating("generate"):
            return generate(self.model, self._attached, inputs, arguments)

    def generate_batch(self, prompts: Sequence[Sequence[int]], **settings: Any) -> "list[Completion]":
        """Complete any number of prompts, of any lengths. Each is a list of token ids."""
        from shardwise.serve.prompts import generate_batch

        with self._generating("generate_batch"):
            return generate_batch(self.model, self._attached, prompts, settings)

    @contextlib.contextmanager
    def _generating(self, what: str) -> Iterator[None]:
        with self._calling(what):
            if self._is_generating:
                raise Error(f"`{what}` was called again from its own streamer; call it afterwards")
            self._is_generating = True
            try:
                yield
            finally:
                self._is_generating = False

    def weight_hashes(self) -> dict[str, str]:
        """The SHA-256 of each parameter and stored buffer, by name."""
        from shardwise.train.weights import Weights

        return self._between_calls(lambda: Weights(self._attached, self.model).hashes())

    def trace(self, path: str | os.PathLike[str]) -> contextlib.AbstractContextManager[None]:
        """Record the calls in a `with` block, and write them as a trace that Perfetto opens."""
        return tracing(self._controller, path, self._between_calls)

    def report(self, path: str | os.PathLike[str]) -> contextlib.AbstractContextManager[None]:
        """Record the calls in a `with` block, and write the plan's report with the timeline of the last."""
        return reporting(
            self._controller, path, self._between_calls, lambda: self.plan, type(self.model).__name__
        )

    def _between_calls(self, work: Callable[[], Any]) -> Any:
        with self._calling("trace, report or weight_hashes"):
            return work()

    @contextlib.contextmanager
    def _calling(self, what: str, waits: bool = True) -> Iterator[None]:
        """With several ranks, calls must not overlap, so that every rank issues its collectives in one order."""
        self._controller.check_open()
        with self._running:
            if waits and not self._is_generating:
                self._await_submitted()
            with contextlib.nullcontext() if self._is_generating else self._coordinator.call(what):
                yield

    def close(self) -> None:
        """Finish the submitted calls, end the workers, and free the devices' memory."""
        try:
            self._await_submitted()
        finally:
            self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        if kind is None:
            self.close()
        else:
            with contextlib.suppress(Error):  # the first error says more
                self._stop()

    def __repr__(self) -> str:
        names = ", ".join(device.name for device in self._controller.options.cluster.devices)
        return f"<{type(self.model).__name__} on {names}>"

    def _stop(self) -> None:
        """A call that is under way in another thread, or that Ctrl-C has left behind, ends with an error."""
        self._background.shutdown(wait=False, cancel_futures=True)
        controller = self._controller
        is_idle = controller.queue.is_idle and (self._submitted is None or self._submitted.done())
        if is_idle and controller.lock.acquire(blocking=False):
            try:
                # With several ranks all results have been delivered, and the others may never close.
                closing.close(self._attached, keeps_values=self._coordinator.size == 1)
            finally:
                controller.lock.release()
        controller.close()

    def _await_submitted(self) -> None:
        if self._submitted and not threading.current_thread().name.startswith("submitted"):
            wait([self._submitted])

"""vLLM's AsyncLLM, with a task for each client that reads its stream as the API server's handler would."""

import asyncio
import contextlib
import contextvars
import functools
import time
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterator
from types import SimpleNamespace
from typing import Any

from prometheus_client import REGISTRY
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.v1.engine import async_llm, input_processor

from vllm_trace.engine.config.core import EngineSpec
from vllm_trace.engine.config.scenario import adapter_of, client_params
from vllm_trace.engine.frontend.core_client import CallFailed, CoreClient
from vllm_trace.engine.frontend.images import connect_the_caches, processed
from vllm_trace.engine.frontend.logger import Logger
from vllm_trace.engine.frontend.loop import SteppedLoop
from vllm_trace.engine.frontend.records import Closed, News, Sent, TurnedAway
from vllm_trace.engine.frontend.telling import as_read, told
from vllm_trace.engine.interface import Halt, Hung, StandInFailed
from vllm_trace.engine.standins.link import nothing, ours, replaced, subclass_with
from vllm_trace.engine.tap import capture
from vllm_trace.engine.tap.answers import wrap
from vllm_trace.traces import calls
from vllm_trace.traces.errors import Cause
from vllm_trace.traces.events import QUEUE
from vllm_trace.traces.scenario.schema import Send, Utility

_CLIENT = contextvars.ContextVar[int]("client")
_REFUSALS = ("ValueError", "VLLMValidationError")
_FROM_THE_CORE = {"GenerationError", "EngineDeadError"}
_METHODS = {calls.PAUSE: "pause_generation", calls.RESUME: "resume_generation"}
"""The frontend's names for those of the core's calls that it names otherwise."""
_DEEPEST = 4


class Frontend:
    def __init__(self, spec: EngineSpec, core: Any) -> None:
        config, renderer, images = spec.config, spec.renderer, spec.encoder_budget[1]
        if images:
            connect_the_caches(renderer, core)
        self._loop, self._news = SteppedLoop(), list[News]()
        self._core = CoreClient(self._on_request, self._news.append, config.model_config.get_vocab_size())
        self._tokenizer, self._may_read = renderer.tokenizer, asyncio.Event()
        self._may_read.set()
        self._tasks: list[asyncio.Task[None]] = []
        """By client."""
        self._inputs: dict[int, asyncio.Queue[Send]] = {}
        """For each client with streaming input, what it has yet to send."""
        self._choices: dict[int, list[str]] = {}
        """By client, its requests' ids in the core."""
        self._errors: list[BaseException] = []
        self._num_errors_told = 0
        self.unread: list[Any] = []
        """The core's outputs that are still in the queue."""
        client = SimpleNamespace(make_async_mp_client=lambda **options: self._core)
        processor = SimpleNamespace(info=SimpleNamespace(skip_prompt_length_check=False))
        budget = SimpleNamespace(encoder_cache_size=images, processor=processor, reset_cache=nothing)
        with (
            replaced(input_processor, "MultiModalBudget", lambda *args: budget),
            replaced(MULTIMODAL_REGISTRY, "supports_multimodal_inputs", lambda *args: bool(images)),
            replaced(async_llm, "EngineCoreClient", client),
            replaced(async_llm, "renderer_from_config", lambda *args: renderer),
            replaced(async_llm, "load_stat_logger_plugin_factories", list),
            replaced(type(config.model_config), "try_get_generation_config", lambda self: {}),
        ):
            server = subclass_with(async_llm.AsyncLLM, {"__del__": nothing})
            loggers = [lambda *args, **kwargs: Logger(self._news.append)]
            self._llm = server(config, None, True, log_requests=False, stat_loggers=loggers)
        self._began = time.monotonic()
        self._metrics = [it for it in REGISTRY._collector_to_names if getattr(it, "_name", "").startswith("vllm:")]
        wrap(self._llm.output_processor, "propagate_error", self._on_the_handlers_error)
        self._uses: Counter[str] = Counter()
        wrap(self._llm.input_processor, "assign_request_id", self._assign_an_id)

    def _assign_an_id(self, assign: Callable[[Any], None], request: Any) -> None:
        """The random suffix counts how often the client's id has been used."""
        self._uses[request.request_id] += 1
        with replaced(input_processor, "random_uuid", lambda: f"{self._uses[request.request_id]:08}"):
            assign(request)

    def connect(self, send: Send) -> int:
        """Returns the new client's number."""
        number, context = len(self._tasks), contextvars.copy_context()
        context.run(_CLIENT.set, number)
        prompt: Any = None if send.resumable else self._prompt(send)
        if send.resumable:
            self._inputs[number] = asyncio.Queue()
            prompt = self._streamed(send, self._inputs[number])
        options = {"lora_request": adapter_of(send), "priority": send.priority}
        stream = self._llm.generate(prompt, client_params(send), send.id, **options)
        self._tasks.append(self._loop.create_task(self._read(number, send, stream), context=context))
        return number

    def send_more(self, client: int, send: Send) -> None:
        """An `update` or a `close`."""
        self._inputs[client].put_nowait(send)

    def disconnect(self, client: int) -> None:
        self._tasks[client].cancel()

    def abort(self, request_id: str) -> None:
        """As the server does when it is asked to cancel a response. The client stays, and gets the end."""
        self._loop.create_task(self._attempt(lambda: self._llm.abort(request_id)))

    def call(self, line: Utility) -> None:
        """Through the frontend's own method for that call, if it has one."""
        method = getattr(self._llm, _METHODS.get(line.method, line.method), None)
        if method is None:
            make = functools.partial(self._core.call_utility_async, line.method, *line.args)
        elif method == self._llm.pause_generation:
            make = functools.partial(method, **dict(zip(("mode", "clear_cache"), line.args, strict=False)))
        else:
            make = functools.partial(method, *line.args)
        self._loop.create_task(self._attempt(make))

    def turned_away(self, core: Any, request: Any, error: Exception) -> None:
        """Do as the core's input thread does when it can't take a request."""
        is_a_miss = type(error).__name__ == "MultiModalCacheMissError" and hasattr(core, "_handle_mm_cache_miss")
        core._handle_mm_cache_miss(request, error) if is_a_miss else core._handle_request_preproc_error(request)
        self._news.append(TurnedAway(request.request_id, f"{type(error).__name__}: {error}"[:300], is_a_miss))

    def let_clients_read(self, may: bool) -> None:
        self._may_read.set() if may else self._may_read.clear()

    def deliver_outputs(self) -> None:
        unread, self.unread = self.unread, []
        for outputs in unread:
            ours(self._core.put)(outputs)

    def settle(self) -> list[News]:
        """Run the frontend until it waits for the core or for a client. Returns what has happened."""
        self._loop.settle()
        if (handler := self._llm.output_handler) is not None and handler.done() and (error := handler.exception()):
            raise error  # it has caught all that is vLLM's
        errors, self._num_errors_told = self._errors[self._num_errors_told :], len(self._errors)
        news = [*map(told, errors), *self._news]
        self._news.clear()
        return news

    def decode(self, token_ids: list[int], *, skip_special_tokens: bool) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens))

    def metrics(self, *, only_gauges: bool = False) -> dict[str, float]:
        """What /metrics would serve, without `vllm:`, `_total` and the buckets. A label of its own stands in braces."""
        served = {}
        for family in (own for it in self._metrics if it._type == "gauge" or not only_gauges for own in it.collect()):
            for name, labels, value, *_ in family.samples:
                own = [it for key, it in labels.items() if key not in ("model_name", "engine")]
                if not name.endswith(("_bucket", "_created")) and len(own) < 2:
                    name = name.removeprefix("vllm:").removesuffix("_total" * (family.type == "counter"))
                    served[name + "".join(f"{{{it}}}" for it in own)] = value
        return served

    @property
    def seconds(self) -> float:
        """Since it was built, on the real clock, which is the one that its statistics read."""
        return time.monotonic() - self._began

    def places_that_keep(self, request_ids: Collection[str]) -> Iterator[tuple[str, str]]:
        """Each of these ids that the output processor still has, with the path of the container."""
        return _places(self._llm.output_processor, "output_processor", request_ids, _DEEPEST)

    def close(self) -> None:
        for task in asyncio.all_tasks(self._loop):
            task.cancel()
        with contextlib.suppress(Hung):
            self._loop.settle()
        self._loop.close()

    async def _streamed(self, send: Send, later: asyncio.Queue[Send]) -> AsyncGenerator[Any, None]:
        yield async_llm.StreamingInput(self._prompt(send))
        while (update := await later.get()).do != "close":
            yield async_llm.StreamingInput(self._prompt(update), client_params(update))

    async def _read(self, client: int, send: Send, stream: AsyncGenerator[Any, None]) -> None:
        try:
            async with contextlib.aclosing(stream):
                async for output in stream:
                    self._news.append(as_read(client, output))
                    await self._may_read.wait()
        except (Exception, Halt, Hung) as error:
            cause = error.__cause__ if type(error).__name__ == "EngineGenerateError" and error.__cause__ else error
            if client not in self._choices and type(cause).__name__ in _REFUSALS:
                why = " ".join(str(cause).split()).rstrip(".")
                cause = StandInFailed(f"its frontend refuses {send.id!r}: {why}", Cause.UNSUPPORTED)
            self._note(cause)
            self._news.append(Closed(client, with_an_error=True))
        else:
            self._news.append(Closed(client, with_an_error=False))

    def _prompt(self, send: Send) -> dict[str, Any]:
        """As the renderer leaves it."""
        salt = {} if send.salt is None else {"cache_salt": send.salt}
        images = processed(send, self._llm.renderer) if send.images else {}
        return {"type": "token", "prompt_token_ids": list(send.prompt), **salt, **images}

    async def _attempt(self, make: Callable[[], Awaitable[Any]]) -> None:
        try:
            with contextlib.suppress(CallFailed):
                await make()
        except (Exception, Halt, Hung) as error:
            self._note(error)

    def _on_the_handlers_error(self, propagate: Callable[[Exception], None], error: Exception) -> None:
        self._note(error)
        propagate(error)

    def _note(self, error: BaseException) -> None:
        """The core may end a request with an error, which the frontend then raises for that client."""
        if error not in self._errors and not _FROM_THE_CORE & {it.__name__ for it in type(error).__mro__}:
            self._errors.append(error)

    def _on_request(self, request: Any) -> None:
        own = self._choices.setdefault(client := _CLIENT.get(), [])
        own += [request.request_id] * (request.request_id not in own)
        params = request.sampling_params
        known = SimpleNamespace(
            request_id=request.request_id, prompt_token_ids=list(request.prompt_token_ids), max_tokens=params.max_tokens
        )
        self._news.append(Sent(client, own.index(request.request_id), capture.submit(known, request, QUEUE, False)))


def _places(value: Any, path: str, request_ids: Collection[str], depth: int) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | set | list):
        yield from ((it, path) for it in value if isinstance(it, str) and it in request_ids)
    inner: dict[Any, Any] = value if isinstance(value, dict) else {}
    if type(value).__module__.startswith(("vllm.v1.engine.", "vllm.v1.metrics.")):
        inner = getattr(value, "__dict__", None) or {it: getattr(value, it) for it in getattr(value, "__slots__", ())}
    for name, it in inner.items() if depth else ():
        yield from _places(it, f"{path}.{name}", request_ids, depth - 1)

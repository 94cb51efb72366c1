"""The routes. None of them compiles or runs a kernel."""

import json
from asyncio import Lock, sleep
from collections.abc import Callable
from dataclasses import asdict
from functools import lru_cache
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic_core import to_json

from ..backends import emit_source
from ..gemm.errors import GemmpickError, InputError
from ..gemm.request import Request as Query
from ..gemm.request import parse_request
from ..gemm.values import reject_unknown
from ..model.answers import Ranking, Selection
from ..model.explain import Explanation, explain_pick
from ..model.selector import Selector
from .schemas import MAX_PROBLEMS, SOURCE, batch_answer, batch_body, record, request_body, responses

MAX_BODY_BYTES = 4_000_000
_REMEMBERED_ANSWERS = 4096


class _TooLarge(InputError):
    pass


async def _read_object(request: Request) -> dict[str, Any]:
    too_large = _TooLarge("body", f"is larger than the limit of {MAX_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError("body", f"is not JSON: {error}") from error
    if not isinstance(fields, dict):
        raise InputError("body", "must be a JSON object")
    return fields


def _json(content: bytes | str, status: int = 200) -> Response:
    return Response(content, status, media_type="application/json")


def _fault(error: InputError, *place: str | int) -> dict[str, Any]:
    field = [] if error.field == "body" else [error.field]
    return {"loc": ["body", *place, *field], "msg": str(error), "type": "value_error"}


async def _refuse(_: Request, error: Exception) -> Response:
    if not isinstance(error, InputError):
        return _json(json.dumps({"detail": str(error)}), 503)  # the registry is locked or gone
    return _json(json.dumps({"detail": [_fault(error)]}), 413 if isinstance(error, _TooLarge) else 422)


def _read_problems(fields: dict[str, Any]) -> list[Any]:
    reject_unknown(fields, ["problems"])
    if not isinstance(problems := fields.get("problems"), list):
        raise InputError("problems", "must be a list of /select requests")
    if len(problems) > MAX_PROBLEMS:
        raise InputError("problems", f"has {len(problems)} entries, and the limit is {MAX_PROBLEMS}")
    return problems


def create_app(selector: Selector) -> FastAPI:
    app = FastAPI(
        title="gemmpick", version=version("gemmpick"), summary="The fastest GEMM kernel for a Hopper GPU."
    )
    app.add_exception_handler(GemmpickError, _refuse)
    # A full search holds about 100 MB while it runs, so they take turns.
    search_turn = Lock()

    def select_now(query: Query) -> bytes:
        return to_json(selector.select(query))

    remembered = lru_cache(maxsize=_REMEMBERED_ANSWERS)(select_now)

    def source_now(query: Query) -> bytes:
        selection = selector.select(query)
        text = emit_source(selection.best.config, selection.problem, "kernel.cu")
        return to_json({"name": selection.best.name, "source": text, "warnings": selection.warnings})

    async def answer(work: Callable[[Query], bytes], query: Query) -> bytes:
        """A catalogue pick is quicker than a hand-over to a thread. Slower work must not hold up the rest."""
        if query.options.scope == "full":
            async with search_turn:
                return await run_in_threadpool(work, query)
        return await run_in_threadpool(work, query) if selector.look_up else work(query)

    async def selection(fields: dict[str, Any]) -> bytes:
        query = parse_request(fields)
        # Long answers would crowd the memory, and a registry may gain measurements at any time.
        return await answer(select_now if selector.look_up or query.options.top_k > 8 else remembered, query)

    @app.post("/select", openapi_extra=request_body(), responses=responses(record(Selection)))
    async def select(request: Request) -> Response:
        """The kernel with the lowest geometric mean of its back-to-back and spaced times."""
        return _json(await selection(await _read_object(request)))

    @app.post("/select/batch", openapi_extra=batch_body(), responses=responses(batch_answer(Selection)))
    async def select_batch(request: Request) -> Response:
        """A /select answer for each problem, in order. A bad entry gets an `error` in its place."""
        results = []
        for index, entry in enumerate(_read_problems(await _read_object(request))):
            try:
                if not isinstance(entry, dict):
                    raise InputError("body", "each problem must be a JSON object")
                results.append(await selection(entry))
            except InputError as error:
                results.append(json.dumps({"error": _fault(error, "problems", index)}).encode())
            await sleep(0)  # other requests get a turn between entries
        return _json(b'{"results":[' + b",".join(results) + b"]}")

    @app.post("/source", openapi_extra=request_body(), responses=responses(SOURCE))
    async def source(request: Request) -> Response:
        """The pick as one CUDA source file, as `gemmpick emit` writes it."""
        return _json(await answer(source_now, parse_request(await _read_object(request))))

    @app.post("/rank", openapi_extra=request_body(with_candidates=True), responses=responses(record(Ranking)))
    async def rank(request: Request) -> Response:
        """Your own configurations, fastest first by their back-to-back time. Invalid ones get a reason."""
        fields = await _read_object(request)
        candidates = fields.pop("candidates", None)
        return _json(
            json.dumps(asdict(await run_in_threadpool(selector.rank, parse_request(fields), candidates)))
        )

    @app.post("/explain", openapi_extra=request_body(), responses=responses(record(Explanation)))
    async def explain(request: Request) -> Response:
        """Why the pick wins, in hardware terms and beside the runner-up."""
        query = parse_request(await _read_object(request))
        return _json(await answer(lambda asked: to_json(explain_pick(selector, asked)), query))

    @app.get("/healthz")
    async def healthz() -> dict[str, str]:
        """Answers once the model is loaded."""
        return {"status": "ok", "model": selector.model.name}

    return app

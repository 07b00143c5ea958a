"""Serves the counts of vLLM's plug-in: `vllm serve ... --middleware jsampler.engines.vllm_metrics.Metrics`.

It runs in the HTTP server's process, so it lies outside the plug-in, which imports vLLM's worker.
"""

from __future__ import annotations

from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

PATH = "/jsampler/metrics"


class Metrics:
    """Answers `GET /jsampler/metrics` in Prometheus's text format, and passes every other request on untouched."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"].removeprefix(scope.get("root_path", "")) != PATH:
            await self._app(scope, receive, send)
            return
        workers = await scope["app"].state.engine_client.collective_rpc("jsampler_stats")
        lines = []
        for name in dict.fromkeys(name for counts in workers for name in counts):
            lines.append(f"# TYPE jsampler_{name}_total counter\n")
            lines += [f'jsampler_{name}_total{{worker="{i}"}} {c[name]}\n' for i, c in enumerate(workers) if name in c]
        await PlainTextResponse("".join(lines))(scope, receive, send)

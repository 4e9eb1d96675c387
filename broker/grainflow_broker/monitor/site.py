"""The broker's web server. It shares the broker's loop, so it needs no lock to read the scheduler."""

from __future__ import annotations

import contextlib
import errno
import logging
import math
import os
import socket
import time
from collections.abc import AsyncIterator, Callable
from importlib import resources

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.exposition import generate_latest

from grainflow_broker.monitor import access, dashboard
from grainflow_broker.monitor.metrics import ClusterCollector
from grainflow_broker.server import Server
from grainflow_protocol import settings
from grainflow_protocol.errors import ConnectError

log = logging.getLogger("grainflow.broker")

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_FILES = {
    "/": ("index.html", "text/html"),
    "/style.css": ("style.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/charts.js": ("charts.js", "text/javascript"),
    "/figures.js": ("figures.js", "text/javascript"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
    "Server": "grainflow",
}


class Site:
    def __init__(self, host: str, port: int, find_token: Callable[[], str]) -> None:
        """Binds at once. `find_token` gives the cluster's token, and is called only if the address is not loopback."""
        self._socket = _listen(host, port)
        host, port = self._socket.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}/"
        self._token = None if settings.is_loopback_host(host) else access.read_only_token(find_token())

    @contextlib.asynccontextmanager
    async def serving(self, server: Server) -> AsyncIterator[None]:
        # A malformed request is answered, and is no news: anyone could fill the log with them.
        quiet = logging.getLogger("grainflow.broker.http")
        quiet.addFilter(lambda record: not record.exc_info or not isinstance(record.exc_info[1], HttpProcessingError))
        runner = web.AppRunner(self._application(server), access_log=None, logger=quiet, shutdown_timeout=0.2)
        await runner.setup()
        try:
            await web.SockSite(runner, self._socket).start()
            hint = "" if self._token is None else " (the password is what `grainflow token --read-only` prints)"
            log.info("dashboard at %s%s", self.url, hint)
            yield
        finally:
            await runner.cleanup()

    def _application(self, server: Server) -> web.Application:
        registry = CollectorRegistry()
        registry.register(ClusterCollector(lambda: server.scheduler))
        ProcessCollector(registry=registry)
        run = os.urandom(8).hex()

        async def health(request: web.Request) -> web.Response:
            return web.Response(text="ok\n")

        async def metrics(request: web.Request) -> web.Response:
            return web.Response(body=generate_latest(registry), headers={"Content-Type": _METRICS_TYPE})

        async def state(request: web.Request) -> web.Response:
            since_s = _seconds(request.query.get("since", "0")) if request.query.get("run") == run else 0.0
            view = dashboard.view(server.scheduler.cluster, time.monotonic(), since_s, request.query.get("job", ""))
            body = msgspec.json.encode(view | {"run": run, "address": server.address})
            return web.Response(body=body, content_type="application/json")

        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            if request.match_info.handler is not health:
                self._check(request)
            return await handler(request)

        application = web.Application(middlewares=[guard])
        application.on_response_prepare.append(_add_headers)
        application.add_routes([web.get("/healthz", health), web.get("/metrics", metrics), web.get("/state", state)])
        application.add_routes(web.get(path, _file(*details)) for path, details in _FILES.items())
        return application

    def _check(self, request: web.Request) -> None:
        if self._token is None:
            if not access.names_loopback(request.headers.get("Host", "")):
                raise web.HTTPForbidden(text="On loopback, grainflow answers only to localhost, 127.0.0.1 and [::1].\n")
        elif not access.carries(request.headers.get("Authorization", ""), self._token):
            raise web.HTTPUnauthorized(
                text="Give what `grainflow token --read-only` prints, as the password or as a bearer token.\n",
                headers={"WWW-Authenticate": 'Basic realm="grainflow token --read-only"'},
            )


def _listen(host: str, port: int) -> socket.socket:
    try:
        # IPv4 first, as for the broker's own socket.
        family, *_, address = min(socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM))
        is_dual = host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, dualstack_ipv6=is_dual)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else getattr(error, "strerror", error)
        hint = ": is another broker running?" if number == errno.EADDRINUSE else ""
        raise ConnectError(f"--http cannot listen on {host or '*'}, port {port}: {reason}{hint}") from None


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(seconds := float(text)):
            return seconds
    raise web.HTTPBadRequest(text="`since` must be a number.\n")


def _file(name: str, kind: str) -> Handler:
    body = resources.files(__package__).joinpath("static", name).read_bytes()

    async def serve(request: web.Request) -> web.Response:
        return web.Response(body=body, content_type=kind, charset="utf-8")

    return serve


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)

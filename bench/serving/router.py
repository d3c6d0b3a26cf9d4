"""A round-robin router. As a program: python -m bench.serving.router PORT URL..."""

import itertools
import sys
from collections.abc import Sequence

from aiohttp import ClientSession, TCPConnector, web

from .process import HOST


async def make_app(urls: Sequence[str]) -> web.Application:
    turns = itertools.cycle(urls)
    session = ClientSession(connector=TCPConnector(limit=0))

    async def forward(request: web.Request) -> web.StreamResponse:
        url, body = next(turns) + request.path, await request.read()
        headers = {"Content-Type": request.content_type}
        async with session.post(url, data=body, headers=headers) as answer:
            response = web.StreamResponse(status=answer.status)
            await response.prepare(request)
            async for piece in answer.content.iter_any():
                await response.write(piece)
        return response

    app = web.Application(client_max_size=1 << 26)
    app.router.add_post("/v1/completions", forward)
    return app


if __name__ == "__main__":
    web.run_app(make_app(sys.argv[2:]), host=HOST, port=int(sys.argv[1]), access_log=None)

"""A FastAPI app that answers as `servers/backend.py` does. It sends ready JSON, so that its own share is small."""

import functools

from fastapi import FastAPI, Response
from msgspec.json import encode

from bench.servers import tools

app = FastAPI()
encoded = functools.cache(lambda count: encode(tools.table(count)))


@app.get("/items/{count}", operation_id="items")
async def items(count: int):
    return Response(encoded(count), media_type="application/json")

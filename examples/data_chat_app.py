"""The data chat as a web application. Any worker can take any turn, and a restart loses no variable.

    pip install '.[client,server]' pandas matplotlib
    uvicorn --app-dir examples data_chat_app:app --workers 2
    curl -T sales.csv localhost:8000/chats/42/files/sales.csv
    curl localhost:8000/chats/42 -d 'import pandas as pd; df = pd.read_csv("sales.csv"); df.head()'
    isolate attach chat-42

No model is called: a turn's body is the code that one would write. A real application would also check whose
chat it is.
"""

import contextlib
import os

from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from isolate import AsyncClient


@contextlib.asynccontextmanager
async def lifespan(app):
    async with AsyncClient() as client:
        yield {"client": client}


def sandbox_of(request):
    """The same one in every worker. The service ends it after half an hour without use."""
    return request.state.client.sandbox(f"chat-{request.path_params['chat']}", idle="30m")


async def turn(request):
    async with sandbox_of(request) as sb:
        before = await sb.mark()
        result = await sb.run((await request.body()).decode())
        changes = await sb.changes(since=before)
    files = [os.path.relpath(path, sb.workdir) for path in (*changes.added, *changes.changed)]
    return JSONResponse(
        {"text": str(result), "outputs": result.outputs, "files": files, "worker": os.getpid()}
    )


async def upload(request):
    async with sandbox_of(request) as sb:
        await sb.files.write_bytes(request.path_params["name"], await request.body())
    return Response(status_code=204)


async def download(request):
    async with sandbox_of(request) as sb:
        try:
            content = await sb.files.read_bytes(request.path_params["name"], max_bytes=50 << 20)
        except FileNotFoundError:
            return Response(status_code=404)
    # The code wrote this file, so no browser may show it as a page of ours.
    return Response(
        content, media_type="application/octet-stream", headers={"Content-Disposition": "attachment"}
    )


app = Starlette(
    lifespan=lifespan,
    routes=[
        Route("/chats/{chat:int}", turn, methods=["POST"]),
        Route("/chats/{chat:int}/files/{name:path}", upload, methods=["PUT"]),
        Route("/chats/{chat:int}/files/{name:path}", download),
    ],
)

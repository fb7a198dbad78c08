"""A support chat at http://127.0.0.1:8000. Start it with `python server.py [PORT]`."""

import sys
from contextlib import asynccontextmanager
from pathlib import Path

import uvicorn
from agent import support
from starlette.applications import Starlette
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

import tenure
from tenure.integrations import ai_sdk

USER = "me"  # Everyone is one user here. In your app, it is whoever has signed in.
SHOWN = {"show_tools": ["find_order", "refund"], "hide_tools": ["ask"], "show_reasoning": True}


@asynccontextmanager
async def lifespan(app):
    async with tenure.open(support, home="chat-data", listen="127.0.0.1:0") as runtime:
        print("Staff approve refunds in the console: tenure console --home chat-data")
        yield {"runtime": runtime}


async def chat(request):
    return await ai_sdk.respond(request, request.state.runtime, user=USER, **SHOWN)


async def threads(request):
    query = {"prefix": f"{USER}:", "text": request.query_params.get("q"), "order": "recent"}
    found = await request.state.runtime.sessions(**query, top_level=True, limit=50)
    return JSONResponse([{"id": each.id.partition(":")[2], "title": each.title} for each in found])


async def rename(request):
    session = request.state.runtime.session(f"{USER}:{request.path_params['id']}")
    await session.update(title=await request.json())
    return JSONResponse(None)


routes = [
    Route("/chat", chat, methods=["POST"]),
    Route("/chat/{id}", chat),
    Route("/chat/{id}/stream", chat, methods=["GET", "DELETE"]),
    Route("/threads", threads),
    Route("/threads/{id}/title", rename, methods=["PUT"]),
    Mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True)),
]
refused = {tenure.TenureError: lambda _, error: JSONResponse({"message": str(error)}, 400)}
app = Starlette(routes=routes, lifespan=lifespan, exception_handlers=refused)
app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])

if __name__ == "__main__":
    uvicorn.run(app, port=int(*sys.argv[1:] or [8000]), timeout_graceful_shutdown=1)

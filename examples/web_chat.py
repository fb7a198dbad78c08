"""A chat endpoint for any AG-UI client, at http://127.0.0.1:8000/chat.

pip install '.[ag-ui]'
uvicorn --app-dir examples web_chat:app
"""

from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.routing import Route

import tenure
from tenure.integrations import ag_ui


async def agent(turn: tenure.Turn) -> str:
    approved = await turn.approve("shout", preview=turn.text, to="user")
    return turn.text.upper() if approved else turn.text


@asynccontextmanager
async def lifespan(app):
    async with tenure.open(agent) as runtime:
        yield {"runtime": runtime}


async def chat(request):
    # Everyone is one user here. In your app, it is whoever has signed in.
    return await ag_ui.respond(request, request.state.runtime, user="me")


app = Starlette(routes=[Route("/chat", chat, methods=["POST"])], lifespan=lifespan)
app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])

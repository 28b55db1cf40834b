"""The relay benchmark's baseline: a FastAPI event stream that does nothing else. Its argument is the port."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator
from typing import Any

import uvicorn
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

app = FastAPI()


@app.get("/liveness")
async def liveness() -> None:
    pass


@app.post("/v1/completions")
async def complete(body: dict[str, Any]) -> StreamingResponse:
    header = {"id": "cmpl-" + 24 * "0", "created": 0, "model": 35 * "m", "object": "text_completion"}

    async def events() -> AsyncIterator[str]:
        for _ in range(body["max_tokens"]):
            choice = {"index": 0, "text": " word", "logprobs": None, "finish_reason": None}
            yield f"data: {json.dumps({**header, 'choices': [choice]})}\n\n"
            await asyncio.sleep(0)  # the streams take turns, as a model's do

    return StreamingResponse(events(), media_type="text/event-stream")


if __name__ == "__main__":
    uvicorn.run(app, port=int(sys.argv[1]), log_level="warning", backlog=4096)

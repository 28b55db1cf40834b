"""OpenVINO GenAI as a peer, since its wheels have no server: `python openvino_server.py FOLDER --port 8103`.

This runs in OpenVINO's own environment, with aiohttp and without Baton. FOLDER is what `optimum-cli export openvino
--task text-generation-with-past` wrote. It serves only what a benchmark needs: streamed completions of token ids.

The engine steps on the event loop's own thread, so no second thread competes with it for the cores or the GIL, and a
new request could not join a step under way in any case. A token's text comes from a table, and not from a detokenizer.
"""

import argparse
import asyncio
import itertools
import json
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai
from aiohttp import web

# A new connection takes several turns of the event loop to reach its handler. With one turn between two steps, its
# request would wait for as many steps.
_TURNS_BETWEEN_STEPS = 8
_NO_TEXT = "\N{REPLACEMENT CHARACTER}"  # a client times only the chunks that have text


class OpenVinoServer:
    def __init__(self, folder: Path, cache_gb: int, batch_tokens: int) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size, scheduler.max_num_batched_tokens = cache_gb, batch_tokens
        scheduler.enable_prefix_caching = False
        self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU")
        self._name = folder.resolve().name
        config = json.loads((folder / "config.json").read_text())
        self._vocab_size, self._context = config["vocab_size"], config["max_position_embeddings"]
        vocabulary = self._pipeline.get_tokenizer().get_vocab()
        self._texts = {token_id: piece.decode(errors="replace") for piece, token_id in vocabulary.items()}
        self._request_ids = itertools.count()
        self._has_work, self._stepped = asyncio.Event(), asyncio.Event()

    async def run(self, port: int) -> None:
        app = web.Application()
        app.add_routes([web.get("/v1/models", self._models), web.post("/v1/completions", self._complete)])
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        print(f"Serving {self._name} at http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
        while await self._has_work.wait():
            while self._pipeline.has_non_finished_requests():
                self._pipeline.step()
                self._stepped.set()  # wakes all that wait now
                self._stepped.clear()
                for _ in range(_TURNS_BETWEEN_STEPS):
                    await asyncio.sleep(0)
            self._has_work.clear()

    async def _models(self, _: web.Request) -> web.Response:
        model = {"id": self._name, "object": "model", "max_model_len": self._context}
        return web.json_response({"object": "list", "data": [model]})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        try:
            prompt, config = self._parse(await request.json())
        except (ValueError, TypeError) as error:
            return web.json_response({"error": {"message": str(error)}}, status=400)
        input_ids = openvino.Tensor(np.array([prompt], np.int64))
        handle = self._pipeline.add_request(next(self._request_ids), input_ids, config)
        self._has_work.set()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            await response.prepare(request)
            async for chunk in self._chunks(handle, len(prompt), config.max_new_tokens):
                await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
            await response.write_eof(b"data: [DONE]\n\n")
        except ConnectionResetError:
            pass  # the client has left
        finally:
            if handle.get_status() == genai.GenerationStatus.RUNNING:
                handle.cancel()
        return response

    def _parse(self, body: Any) -> tuple[list[int], Any]:
        if not isinstance(body, dict) or not body.get("stream"):
            raise ValueError("Only streams are served; set stream to true.")
        prompt, max_tokens, temperature = body.get("prompt"), body.get("max_tokens", 16), body.get("temperature", 1)
        if not (prompt and all(isinstance(each, int) and 0 <= each < self._vocab_size for each in prompt)):
            raise ValueError(f"prompt must be a list of token ids below {self._vocab_size}.")
        if not (isinstance(max_tokens, int) and 0 < max_tokens <= self._context - len(prompt)):
            raise ValueError(f"max_tokens must be positive, and with the prompt at most {self._context}.")
        config = genai.GenerationConfig(max_new_tokens=max_tokens, ignore_eos=bool(body.get("ignore_eos")))
        if temperature > 0:
            config.do_sample, config.temperature = True, temperature
        return prompt, config

    async def _chunks(self, handle: Any, prompt_tokens: int, max_tokens: int) -> AsyncIterator[dict[str, Any]]:
        """One chunk for each token, and a last one with the finish reason and the usage."""
        count = 0
        while handle.can_read() or handle.get_status() == genai.GenerationStatus.RUNNING:
            if not handle.can_read():
                await self._stepped.wait()
                continue
            for output in handle.read().values():
                for token_id in output.generated_ids:
                    count += 1
                    yield {"choices": [{"index": 0, "text": self._texts.get(token_id) or _NO_TEXT}]}
        if handle.get_status() == genai.GenerationStatus.IGNORED:
            yield {"error": {"message": "The request does not fit the KV cache; raise --cache-gb."}}
            return
        choice = {"index": 0, "text": "", "finish_reason": "length" if count == max_tokens else "stop"}
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": count, "total_tokens": prompt_tokens + count}
        yield {"choices": [choice], "usage": usage}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serves an OpenVINO model on 127.0.0.1, for benchmarks.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--port", type=int, default=8103, help="0 takes a free one")
    # At 16 bits, 8,192 tokens of SmolLM2-1.7B take 1.6 GB.
    parser.add_argument("--cache-gb", type=int, default=2, help="the size of the KV cache")
    parser.add_argument("--batch-tokens", type=int, default=512, help="the most tokens in one step")
    options = parser.parse_args()
    asyncio.run(OpenVinoServer(options.folder, options.cache_gb, options.batch_tokens).run(options.port))

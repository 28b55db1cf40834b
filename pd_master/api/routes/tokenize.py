"""The routes that only tokenize. They need no node."""

from abc import abstractmethod

from fastapi import APIRouter, Request, Response
from pydantic import Field
from starlette.requests import ClientDisconnect

from baton_common.net.race import race
from pd_master.api import bodies
from pd_master.api.bodies import JsonBody, body_limit_bytes, body_spec, in_thread, parse_body, read_body
from pd_master.api.dialects.anthropic_request import AnthropicPrompt
from pd_master.api.dialects.base import BodyWithModelName
from pd_master.api.dialects.lightllm import LightLlmMediaFields
from pd_master.api.fields.messages import ChatPromptOptions, Messages, attachments_in
from pd_master.api.fields.unsupported import PROMPT_FIELDS, ignored_fields_header, unsupported
from pd_master.api.middleware import tenant_of
from pd_master.api.responses import Json, encode_json_in_slices
from pd_master.errors import invalid
from pd_master.media.attachment import Attachments
from pd_master.serving.input_processor import InputProcessor
from pd_master.serving.models import ServedModels


class TokenizerRequestBody(BodyWithModelName):
    refused = PROMPT_FIELDS  # a client may send a whole chat request, whose sampling fields do not matter here

    @abstractmethod
    def reply(self, processor: InputProcessor) -> Json: ...


class TokenizeRequest(TokenizerRequestBody, ChatPromptOptions):
    prompt: str | None = None
    messages: Messages | None = None
    return_token_strs: bool = False

    def attachments(self) -> Attachments:
        return attachments_in(self.messages or [])

    def reply(self, processor: InputProcessor) -> Json:
        files = (self.model_extra or {}).get("multimodal_params")
        if files and (not isinstance(files, dict) or any(files.values())):
            raise unsupported("multimodal_params", elsewhere=True)
        tokenizer = processor.tokenizer
        if self.messages is not None and self.prompt is None:
            token_ids = processor.encode_chat(self.conversation(self.messages, processor)).token_ids
        elif self.prompt is not None and self.messages is None:
            if self.tools:
                raise invalid("tools", "they need messages")
            token_ids = tokenizer.encode(self.prompt, "prompt", add_special_tokens=self.add_special_tokens is not False)
        else:
            raise invalid("prompt", "give either this or messages")
        return {
            "count": len(token_ids),
            "max_model_len": processor.context_tokens,
            "tokens": list(token_ids),
            "token_strs": [tokenizer.backend.id_to_token(i) for i in token_ids] if self.return_token_strs else None,
        }


class DetokenizeRequest(TokenizerRequestBody):
    tokens: list[int] = Field(fail_fast=True)

    def reply(self, processor: InputProcessor) -> Json:
        processor.tokenizer.check_ids(self.tokens, "tokens")
        return {"prompt": processor.tokenizer.decode(self.tokens)}


class TokenCountParameters(JsonBody):
    add_special_tokens: bool = True


class TokenCountRequest(LightLlmMediaFields, TokenizeRequest):
    """The body of LightLLM's `/tokens`. Baton also takes a conversation in it."""

    text: str | None = None
    parameters: TokenCountParameters = TokenCountParameters()

    def attachments(self) -> Attachments:
        return attachments_in(self.messages or []) if self.text is None else super().attachments()

    def reply(self, processor: InputProcessor) -> Json:
        if self.text is None and self.messages is None:
            raise invalid("text", "Field required")
        if self.text is None:
            if super().attachments():
                raise unsupported("multimodal_params", elsewhere=True, instead="a message's parts")
            return {"ntokens": super().reply(processor)["count"]}
        special = self.parameters.add_special_tokens
        prompt = processor.encode_text(self.text, "text", super().attachments(), add_special_tokens=special)
        return {"ntokens": len(prompt.token_ids)}


class AnthropicCountRequest(TokenizerRequestBody, AnthropicPrompt):
    def reply(self, processor: InputProcessor) -> Json:
        return {"input_tokens": len(processor.encode_chat(self.conversation(processor)).token_ids)}


def tokenize_routes(models: ServedModels) -> APIRouter:
    routes = APIRouter()

    async def respond(data: bytes, schema: type[TokenizerRequestBody]) -> Response:
        body = await in_thread(len(data), parse_body, data, schema, models.max_model_len)
        default = models.first_for("generate") if body.model is None else None
        processor = (default or models.named(body.model)).processor
        async with processor.load_media(body.attachments()):
            return await in_thread(len(data), reply_to, body, processor)

    def reply_to(body: TokenizerRequestBody, processor: InputProcessor) -> Response:
        content = encode_json_in_slices(body.reply(processor), depth=1)
        return Response(content, 200, ignored_fields_header(body), "application/json")

    def add(method: str, path: str, schema: type[TokenizerRequestBody], summary: str) -> None:
        documented = method == "POST"  # OpenAPI has no place for the body of a GET
        spec = body_spec(schema)

        @routes.api_route(path, methods=[method], summary=summary, openapi_extra=spec, include_in_schema=documented)
        async def tokens(request: Request) -> Response:
            try:
                data = await read_body(request, body_limit_bytes(models.takes_media))
            except ClientDisconnect:
                return Response(status_code=400)
            with tenant_of(request).admit():
                reply = await race(respond(data, schema), bodies.wait_for_disconnect(request.receive))
            return reply or Response(status_code=400)

    add("POST", "/tokenize", TokenizeRequest, "A text or a conversation as token ids")
    add("POST", "/detokenize", DetokenizeRequest, "Token ids as text")
    add("POST", "/v1/messages/count_tokens", AnthropicCountRequest, "Count a conversation's tokens, as Anthropic does")
    for method in ("POST", "GET"):
        add(method, "/tokens", TokenCountRequest, "Count a text's tokens, as LightLLM does")
    return routes

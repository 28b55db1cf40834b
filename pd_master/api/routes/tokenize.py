"""The routes that only tokenize. They need no node."""

from abc import abstractmethod

from fastapi import APIRouter, Request, Response
from pydantic import Field
from starlette.requests import ClientDisconnect

from baton_common.net.race import race
from pd_master.api.bodies import JsonBody, body_limit_bytes, disconnect, in_thread, parse_body, read_body
from pd_master.api.dialects.lightllm import MultimodalFields
from pd_master.api.fields.messages import ChatOptions, Messages, attachments_in
from pd_master.api.fields.unsupported import OF_THE_PROMPT, CheckedFields, ignored_fields, unsupported
from pd_master.api.openapi import takes
from pd_master.api.responses import Json, encode_gently
from pd_master.errors import invalid
from pd_master.media.attachment import Attachment
from pd_master.serving.service import GenerationService


class TokenRequest(CheckedFields):
    refused = OF_THE_PROMPT  # a whole chat request may be sent

    model: str | None = None

    def attachments(self) -> list[tuple[str, Attachment]]:
        return []

    @abstractmethod
    def answer(self, service: GenerationService) -> Json: ...


class TokenizeRequest(TokenRequest, ChatOptions):
    prompt: str | None = None
    messages: Messages | None = None
    return_token_strs: bool = False

    def attachments(self) -> list[tuple[str, Attachment]]:
        return attachments_in(self.messages or [])

    def answer(self, service: GenerationService) -> Json:
        if (files := (self.model_extra or {}).get("multimodal_params")) and (
            not isinstance(files, dict) or any(files.values())
        ):
            raise unsupported("multimodal_params", elsewhere=True)
        tokenizer = service.tokenizer
        if self.messages is not None and self.prompt is None:
            conversation = self.conversation(self.messages, service)
            token_ids = conversation.encode(conversation.render(service.template), tokenizer).token_ids
        elif self.prompt is not None and self.messages is None:
            if self.tools:
                raise invalid("tools", "they need messages")
            token_ids = tokenizer.encode(self.prompt, "prompt", add_special_tokens=self.add_special_tokens is not False)
        else:
            raise invalid("prompt", "give either this or messages")
        return {
            "count": len(token_ids),
            "max_model_len": service.context_tokens,
            "tokens": list(token_ids),
            "token_strs": [tokenizer.backend.id_to_token(i) for i in token_ids] if self.return_token_strs else None,
        }


class DetokenizeRequest(TokenRequest):
    tokens: list[int] = Field(fail_fast=True)

    def answer(self, service: GenerationService) -> Json:
        service.tokenizer.check_ids(self.tokens, "tokens")
        return {"prompt": service.tokenizer.decode(self.tokens)}


class CountParameters(JsonBody):
    add_special_tokens: bool = True


class CountRequest(MultimodalFields, TokenizeRequest):
    """LightLLM's, which also takes a conversation."""

    text: str | None = None
    parameters: CountParameters = CountParameters()

    def attachments(self) -> list[tuple[str, Attachment]]:
        return attachments_in(self.messages or []) if self.text is None else super().attachments()

    def answer(self, service: GenerationService) -> Json:
        if self.text is None and self.messages is None:
            raise invalid("text", "Field required")
        if self.text is None:
            if super().attachments():
                raise unsupported("multimodal_params", elsewhere=True, instead="a message's parts")
            return {"ntokens": super().answer(service)["count"]}
        prompt = self.prompt_of(self.text, "text", service, add_special_tokens=self.parameters.add_special_tokens)
        return {"ntokens": len(prompt.token_ids)}


def token_routes(service: GenerationService) -> APIRouter:
    routes = APIRouter()

    async def answer(data: bytes, schema: type[TokenRequest]) -> Response:
        body = await in_thread(len(data), parse_body, data, schema, service.tokenizer.max_model_len)
        service.require_model(body.model)
        async with service.media.loaded(body.attachments()):
            return await in_thread(len(data), reply_to, body)

    def reply_to(body: TokenRequest) -> Response:
        return Response(encode_gently(body.answer(service), depth=1), 200, ignored_fields(body), "application/json")

    def add(method: str, path: str, schema: type[TokenRequest], summary: str) -> None:
        documented = method == "POST"  # OpenAPI has no place for the body of a GET

        @routes.api_route(
            path, methods=[method], summary=summary, openapi_extra=takes(schema), include_in_schema=documented
        )
        async def tokens(request: Request) -> Response:
            try:
                data = await read_body(request, body_limit_bytes(service))
            except ClientDisconnect:
                return Response(status_code=400)
            return await race(answer(data, schema), disconnect(request.receive)) or Response(status_code=400)

    add("POST", "/tokenize", TokenizeRequest, "A text or a conversation as token ids")
    add("POST", "/detokenize", DetokenizeRequest, "Token ids as text")
    for method in ("POST", "GET"):
        add(method, "/tokens", CountRequest, "Count a text's tokens, as LightLLM does")
    return routes

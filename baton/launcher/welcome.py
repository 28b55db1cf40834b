"""Waits until a cluster is ready, and then prints its address and a first request to try."""

import json
import logging
import shlex
import ssl
import time
from collections.abc import Sequence
from typing import Any

from baton.launcher import parent_watch
from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.logs import logs_json
from baton_common.net.endpoint import CALL_ERRORS, HttpEndpoint
from baton_common.settings import MasterSettings

logger = logging.getLogger(__name__)

POLL_S = 0.1


def is_ready(master: HttpEndpoint) -> bool:
    try:
        return master.status_of("/health", timeout_s=1) == 200
    except ssl.SSLCertVerificationError as error:
        raise SetupError(f"Nodes would refuse --tls-cert: {error.verify_message}.") from error
    except CALL_ERRORS:
        return False


def welcome_when_ready(master: HttpEndpoint, checkpoint: Checkpoint, settings: MasterSettings) -> None:
    try:
        while not is_ready(master):
            time.sleep(POLL_S)
    except SetupError:
        return  # nodes may dial the master by a name that the certificate has, and report it if not
    welcome(master, checkpoint, settings)


def welcome(master: HttpEndpoint, checkpoint: Checkpoint, settings: MasterSettings, added: Sequence[str] = ()) -> None:
    names = dict.fromkeys([*(settings.served_model_name or [checkpoint.name]), *added])
    greeting = f"Baton is serving {', '.join(names)} at {master}"
    if (launcher := parent_watch.launcher_socket()) is not None:
        launcher.sendall(f"{parent_watch.READY}{master}\n".encode())
    elif logs_json():
        logger.info("%s", greeting)
    else:
        example = _first_request(master, checkpoint, settings)
        uses = "to watch it and to chat" if checkpoint.task == "generate" else "to watch it"
        print(f"\n{greeting}\nOpen that in a browser {uses}, or try:\n\n  {example}\n", flush=True)


def _first_request(master: HttpEndpoint, checkpoint: Checkpoint, settings: MasterSettings) -> str:
    chat = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "max_tokens": 32}
    body: dict[str, Any]
    can_chat = settings.chat_template or checkpoint.has_chat_template
    route, body = ("chat/completions", chat) if can_chat else ("completions", {"prompt": "Hello"})
    if checkpoint.task == "embed":
        route, body = "embeddings", {"input": "Hello"}
    elif checkpoint.task == "rerank":
        route, body = "rerank", {"query": "Which is a bird?", "documents": ["A trout is a fish.", "A wren is a bird."]}
    curl = ["curl", f"{master}/v1/{route}", "-H", "Content-Type: application/json", "-d", json.dumps(body)]
    if master.ca_file is not None:
        curl += ["--cacert", str(master.ca_file)]
    return shlex.join(curl) + (' -H "Authorization: Bearer $BATON_API_KEY"' if settings.needs_key else "")

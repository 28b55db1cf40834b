"""The end of a start: the address, and a first request to try."""

import json
import shlex
import ssl
import time

from common.checkpoint import Checkpoint
from common.endpoint import CALL_ERRORS, Endpoint
from common.errors import SetupError
from common.settings import MasterSettings

POLL_S = 0.1


def is_ready(master: Endpoint) -> bool:
    try:
        return master.status_of("/health", timeout_s=1) == 200
    except ssl.SSLCertVerificationError as error:
        raise SetupError(f"Nodes would refuse --tls-cert: {error.verify_message}.") from error
    except CALL_ERRORS:
        return False


def welcome_when_ready(master: Endpoint, checkpoint: Checkpoint, settings: MasterSettings) -> None:
    try:
        while not is_ready(master):
            time.sleep(POLL_S)
    except SetupError:
        return  # the nodes may know the certificate under another name, and say so themselves if not
    welcome(master, checkpoint, settings)


def welcome(master: Endpoint, checkpoint: Checkpoint, settings: MasterSettings) -> None:
    chat = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "max_tokens": 32}
    can_chat = settings.chat_template or checkpoint.has_chat_template
    route, body = ("chat/completions", chat) if can_chat else ("completions", {"prompt": "Hello"})
    curl = ["curl", f"{master}/v1/{route}", "-H", "Content-Type: application/json", "-d", json.dumps(body)]
    if master.ca_file is not None:
        curl += ["--cacert", str(master.ca_file)]
    line = shlex.join(curl) + (' -H "Authorization: Bearer $BATON_API_KEY"' if settings.api_key else "")
    print(f"\nBaton is serving {settings.served_model_name or checkpoint.name} at {master}\n\n  {line}\n", flush=True)

"""Models from the hub, of which a mirror may carry only some."""

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError
from tokenizers import Tokenizer

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.settings import ModelSettings

GPT2, SMOLVLM = "openai-community/gpt2", "HuggingFaceTB/SmolVLM-256M-Instruct"
GRANITE_MOE, OLMO_2 = "ibm-granite/granite-3.1-1b-a400m-instruct", "allenai/OLMo-2-0425-1B-Instruct"
PYTHIA = "EleutherAI/pythia-160m"


def saved_tokenizer(name):
    """The `tokenizers` library on the model's own file, with nothing between."""
    return Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))


def is_on_offer(name):
    """Downloads it. Any failure but the hub's refusal is raised."""
    try:
        return bool(Checkpoint(ModelSettings(name)).weight_files)
    except SetupError as error:
        cause = error
        while cause := cause.__cause__:
            if isinstance(cause, HfHubHTTPError) and cause.response.status_code in (403, 404):
                return False
        raise

"""LoRA adapters, saved by PEFT, and the models that PEFT merges them into."""

import warnings

import peft
import torch

from tests.support.families import load_oracle


def save_adapter(base, folder, seed=0, **options):
    """Returns the merged model. The updates are large enough that a wrong one shows."""
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(
            load_oracle(base), peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", **options})
        )
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(0, 0.1)
        model.save_pretrained(folder, save_embedding_layers=False)
        return model.merge_and_unload().eval()

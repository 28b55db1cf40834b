"""Checkpoints with an MTP head, under the names that the published ones have. The head is of transformers' classes."""

import copy
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpLayer

_QWEN = {
    "mtp_block.": "mtp.layers.0.",
    "enorm.": "mtp.pre_fc_norm_embedding.",
    "hnorm.": "mtp.pre_fc_norm_hidden.",
    "eh_proj.": "mtp.fc.",
    "post_norm.": "mtp.norm.",
}
_LAST = "model.layers.3."
_DEEPSEEK = {"mtp_block.": _LAST, "post_norm.": f"{_LAST}shared_head.norm.", "": _LAST}


class ModelWithHead:
    def __init__(self, source, folder, *, predictable=False):
        """A `predictable` model's next token depends mostly on its last one, and so its head is mostly right."""
        torch.manual_seed(0)
        self.model = model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()
        config, last_norm = model.config, model.model.norm
        self.head = head = MtpLayer(config, type(model.model.layers[1]), type(last_norm), layer_idx=1).eval()
        head.mtp_block = copy.deepcopy(model.model.layers[1])
        for norm in (head.enorm, head.hnorm, head.post_norm):
            norm.weight.data += 0 if predictable else torch.rand(config.hidden_size) - 0.5
        if predictable:
            head.post_norm.weight.data = last_norm.weight.data.clone()
            head.eh_proj.weight.data = torch.eye(config.hidden_size, 2 * config.hidden_size)
            for name, weight in (*model.named_parameters(), *head.named_parameters()):
                weight.data *= 0.02 if any(each in name for each in ("o_proj", "out_proj", "down_proj")) else 1
        self.folder = shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
        model.save_pretrained(folder)
        tensors, names = load_file(folder / "model.safetensors"), _QWEN if "qwen" in config.model_type else _DEEPSEEK
        for name, weight in head.state_dict().items():
            own = next(each for each in names if name.startswith(each))
            tensors[names[own] + name.removeprefix(own)] = weight
        save_file(tensors, folder / "model.safetensors")

    @torch.no_grad()
    def head_logits(self, token_ids, first, drafted):
        """For the token after the drafted ones, from a head that sees the positions from `first` on."""
        decoder = self.model.model
        states = decoder(torch.tensor([token_ids[:-1]])).last_hidden_state[:, first - 1 :]
        for count in range(len(drafted) + 1):
            embedded = decoder.embed_tokens(torch.tensor([token_ids[first:] + drafted[:count]]))
            positions = torch.arange(first, first + (rows := embedded.shape[1]))[None]
            axes = positions.expand(3, 1, rows) if "qwen" in decoder.config.model_type else positions
            mask = torch.full((1, 1, rows, rows), -torch.inf).triu(1)
            out = self.head(embedded, states, decoder.rotary_emb(embedded, axes), mask, positions, None)
            states = torch.cat([states, out[:, -1:]], dim=1)
        return self.model.lm_head(out)[0, -1].numpy()

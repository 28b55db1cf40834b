"""Small embedding models and cross-encoders with random weights, and what `transformers` computes with them."""

import json

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers import processors

from tests.support.models import BOS, EOS, VOCAB_SIZE, byte_tokenizer, save

HIDDEN, POSITIONS = 72, 160
PAD = ord("_")  # RoBERTa gives it no position, even in the middle of a text
_SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": HIDDEN, "num_hidden_layers": 2, "num_attention_heads": 6}
_SIZES |= {"intermediate_size": 100, "max_position_embeddings": POSITIONS}
_ROBERTA = {"pad_token_id": PAD, "max_position_embeddings": POSITIONS + PAD + 1, "type_vocab_size": 1}
_DECODER = {"num_key_value_heads": 2, "head_dim": 20, "tie_word_embeddings": False}
_OPTIONS = {
    "bert": {},
    "distilbert": {"hidden_dim": 100},
    "mpnet": {"max_position_embeddings": POSITIONS + 2},
    **dict.fromkeys(["roberta", "xlm-roberta", "camembert"], _ROBERTA),
    **dict.fromkeys(["llama", "qwen2", "qwen3"], _DECODER),
    "mistral": _DECODER | {"sliding_window": 21},
}
KINDS = list(_OPTIONS)


def write_json(file, content):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content))


def _save_random(model_class, kind, folder, **options):
    torch.manual_seed(0)
    model = model_class.from_config(hf.AutoConfig.for_model(kind, **_SIZES | _OPTIONS[kind] | options))
    for name, tensor in model.named_parameters():
        if tensor.ndim == 1:
            tensor.data.uniform_(-0.3, 0.3).add_(name.endswith("weight"))
        else:
            tensor.data.normal_(0, 1.2 / tensor.shape[1] ** 0.5)
    tokenizer = byte_tokenizer()
    pair = "<s> $A </s> </s> $B </s>" if _OPTIONS[kind] is _ROBERTA else "<s> $A </s> $B:1 </s>:1"
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", pair, [("<s>", BOS), ("</s>", EOS)])
    return save(model, folder, tokenizer, template=None)


def save_reranker(folder, kind="bert", **options):
    return _save_random(hf.AutoModelForSequenceClassification, kind, folder, **{"num_labels": 1, **options})


def save_embedder(folder, kind="bert", pooling=None, dense=None, **options):
    """In the older layout, which most published models have. `dense` is that layer's inputs and outputs."""
    _save_random(hf.AutoModel, kind, folder, **options)
    names = ["Transformer", "Pooling", *["Dense"] * bool(dense), "Normalize"]
    paths = ["", *(f"{number}_{name}" for number, name in enumerate(names[1:], 1))]
    listed = [
        {"path": path, "type": f"sentence_transformers.models.{name}"} for path, name in zip(paths, names, strict=True)
    ]
    write_json(folder / "modules.json", listed)
    write_json(folder / "1_Pooling/config.json", pooling or {"pooling_mode_mean_tokens": True})
    if dense:
        write_json(folder / "2_Dense/config.json", {"in_features": dense[0], "out_features": dense[1]})
        tensors = {f"linear.{name}": tensor for name, tensor in torch.nn.Linear(*dense).state_dict().items()}
        save_file(tensors, folder / "2_Dense/model.safetensors")
    return folder


class Oracle:
    """Takes one text at a time, so nothing is padded. The library's own tokenizer frames and truncates it."""

    def __init__(self, folder):
        self._folder, self._embeds = folder, (folder / "modules.json").exists()
        self._model = (hf.AutoModel if self._embeds else hf.AutoModelForSequenceClassification).from_pretrained(folder)
        self.tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(folder)

    def inputs(self, *texts, max_length=POSITIONS):
        has_types = self._model.config.model_type == "bert"
        options = {"truncation": True, "max_length": max_length, "return_token_type_ids": has_types}
        return self.tokenizer(*([text] for text in texts), return_tensors="pt", **options)

    @torch.no_grad()
    def score(self, query, document, **options):
        return self._model(**self.inputs(query, document, **options)).logits.item()

    @torch.no_grad()
    def embedding(self, text, pool=lambda states: states.mean(0), **options):
        vector = pool(self._model(**self.inputs(text, **options)).last_hidden_state[0])
        if (file := self._folder / "2_Dense/model.safetensors").exists():
            dense = load_file(file)
            vector = torch.tanh(dense["linear.weight"] @ vector + dense["linear.bias"])
        return (vector / vector.norm()).numpy()

"""Takes a message with files through the master's preprocessing and an engine, all inside the test's own process."""

import base64
import secrets

from baton_common.checkpoint import Checkpoint
from baton_common.protocol.messages import Attempt, GenerateCommand
from baton_common.protocol.sampling_params import SamplingParams
from baton_common.settings import MasterSettings, ModelSettings
from model_engine.scheduling.sequence import Sequence
from pd_master.chat.conversation import Conversation
from pd_master.chat.template import ChatTemplate
from pd_master.chat.tools import ToolSet
from pd_master.media.attachment import Attachment
from pd_master.media.loader import MediaLoader
from pd_master.media.placeholders import MEDIA_MARK, PlaceholderInserter
from pd_master.text.tokenizer import Tokenizer


def media_loader(folder, **settings):
    checkpoint = Checkpoint(ModelSettings(str(folder)))
    return MediaLoader(
        checkpoint, MasterSettings(**settings), checkpoint.load_tokenizer().backend_tokenizer.id_to_token
    )


def tokenized(folder, messages):
    checkpoint, processor = Checkpoint(ModelSettings(str(folder))), media_loader(folder).processor
    pretrained, attachments = checkpoint.load_tokenizer(), []

    def text_of(part):
        if part["type"] == "text":
            return part["text"]
        attachment = Attachment(part["type"].removesuffix("_url"), "")
        attachment.processed = processor(attachment, base64.b64decode(part[part["type"]]["url"].split(",")[1]))
        attachments.append(("", attachment))
        return MEDIA_MARK

    turns = [message | {"content": "".join(map(text_of, message["content"]))} for message in messages]
    tokenizer = Tokenizer(checkpoint, pretrained)
    conversation = Conversation(turns, ToolSet([]), inserter=PlaceholderInserter(processor, tokenizer, attachments))
    return conversation.encode(conversation.render(ChatTemplate(pretrained, None, tokenizer.eos_ids)), tokenizer)


def answers(probe, prompts, new_tokens, cache_salt=None):
    """For each prompt, the answer's ids and their logits. The probe's engine computes the prompts together."""
    engine, sequences = probe.engine, []
    probe.generate([], 0)  # forgets the logits so far
    for seed, prompt in enumerate(prompts):
        request = GenerateCommand(
            Attempt("test", seed, 0),
            prompt.token_ids,
            len(prompt.token_ids) + new_tokens,
            SamplingParams(seed=seed, temperature=0),
            cache_salt=secrets.token_hex(8) if cache_salt is None else cache_salt,
            media_items=prompt.media_items,
        )
        sequences.append(sequence := Sequence.of(request))
        inputs = {file.digest: file.inputs for file in prompt.media}
        assert engine.encoder_cache.hold(sequence, 0)
        for key, item, number in list(engine.encoder_cache.missing(sequence)):
            engine.encoder_cache.add(key, item, number, engine.encoder(base64.b64decode(inputs[item.digest][number])))
        engine.scheduler.add(sequence)
    while engine.step(lambda: 0.0):
        pass
    for sequence in sequences:
        engine.encoder_cache.release(sequence)
    return [(each.token_ids[-new_tokens:], probe.logits_of(each)) for each in sequences]

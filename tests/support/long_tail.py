"""Small checkpoints of architectures that Baton has no file for."""

from benchmarks.architectures import save_tiny
from tests.support.models import save

# With sliding layers and a scale on the logits, learned positions, experts, and latent attention.
ARCHITECTURES = "cohere2", "opt", "olmoe", "minicpm3", "starcoder2", "glm4"


def save_architecture(model_type, folder):
    model = save_tiny(model_type, folder)
    model.config.logit_scale = 0.9
    return save(model, folder)

"""Pictures, videos and sounds: from a part of a request to placeholders in its prompt and pieces for an encoder."""

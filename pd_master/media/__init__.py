"""Images, video and audio: from a request's files to placeholders in its prompt and inputs for an encoder."""

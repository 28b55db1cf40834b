"""`baton bench`: a load, sent to OpenAI-compatible servers, and what came of it."""

"""The receiving end of a KV transfer."""

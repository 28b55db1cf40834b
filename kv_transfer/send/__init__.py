"""The sending end of a KV transfer."""

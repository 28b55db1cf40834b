"""The master's HTTP server. Each dialect (an API's request and reply format) translates to one request type."""

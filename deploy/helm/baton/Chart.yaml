apiVersion: v2
name: baton
description: An LLM server with prefill/decode disaggregation.
version: 0.1.0
kubeVersion: ">=1.25.0-0"

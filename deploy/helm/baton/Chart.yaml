apiVersion: v2
name: baton
description: A language-model server that reads prompts on some nodes and writes answers on others.
version: 0.1.0
kubeVersion: ">=1.25.0-0"

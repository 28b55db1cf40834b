"""The files in `deploy`, read as Kubernetes and Compose would read them."""

import json
import re
import subprocess
from base64 import b64decode
from dataclasses import dataclass
from pathlib import Path

import typer
import yaml

from baton.cli.main import app
from tests.support.programs import program

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "helm" / "baton"
COMPOSE = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
_COMMANDS = typer.main.get_command(app).commands


@dataclass
class Container:
    arguments: list
    environment: dict

    def parse(self, monkeypatch):
        """The flags' values, from the real parser. That would ignore a variable which it does not know."""
        name, *arguments = self.arguments
        known = {parameter.envvar for parameter in _COMMANDS[name].params}
        assert {variable for variable in self.environment if variable.startswith("BATON_")} <= known
        with monkeypatch.context() as patch:
            for variable, value in self.environment.items():
                patch.setenv(variable, value)
            return _COMMANDS[name].make_context(name, arguments).params


def helm(*arguments, values):
    line = [program("helm"), *arguments, CHART, "--values=-"]
    return subprocess.run(line, input=json.dumps(values), capture_output=True, text=True)


class Release:
    def __init__(self, values, name="demo"):
        result = helm("template", name, "--namespace=models", values=values)
        assert result.returncode == 0, result.stderr
        self.manifests = list(filter(None, yaml.safe_load_all(result.stdout)))
        self.deployments = {
            each["metadata"]["labels"]["app.kubernetes.io/component"]: each for each in self.all("Deployment")
        }
        self.pods = {role: each["spec"]["template"]["spec"] for role, each in self.deployments.items()}

    def all(self, kind):
        return [manifest for manifest in self.manifests if manifest["kind"] == kind]

    def selected(self, labels):
        """The roles whose pods have these labels."""
        templates = {role: each["spec"]["template"] for role, each in self.deployments.items()}
        return {role for role, each in templates.items() if labels.items() <= each["metadata"]["labels"].items()}

    def container(self, role, pod_ip):
        """A Secret that the chart does not make holds its own name and key."""
        secrets = {each["metadata"]["name"]: each["data"] for each in self.all("Secret")}

        def value(variable):
            match variable:
                case {"value": text}:
                    return text
                case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                    return pod_ip
                case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                    return b64decode(secrets[name][key]).decode() if name in secrets else f"{name}/{key}"

        (container,) = self.pods[role]["containers"]
        environment = {variable["name"]: value(variable) for variable in container["env"]}
        arguments = [re.sub(r"\$\((\w+)\)", lambda name: environment[name[1]], each) for each in container["args"]]
        return Container(arguments, environment)


def composed(name, **shell):
    """A variable without a value, or with `${...}`, is taken from the shell."""
    given = COMPOSE[name]["environment"].items()
    environment = {
        key: shell[key] if not value or "${" in value else value for key, value in given if value or key in shell
    }
    return Container(COMPOSE[name]["command"], environment)

"""A real dispatcher, and the clients who check what it delivers."""

from dataclasses import replace

from baton_common.protocol.messages import Attempt, PromptLogprobs, SampledToken
from pd_master.cluster.registry import NodeRegistry
from pd_master.scheduling.actions import DeliverOutput, DisconnectNode, KvPathDownEvent, PrefixCopyObserved, SendToNode
from pd_master.scheduling.dispatcher import Dispatcher
from pd_master.scheduling.phases import DispatchPhase
from pd_master.scheduling.selectors import create_selector
from tests.simulation.link import HEARTBEAT_S
from tests.simulation.toy import NOT_FINITE, true_answer


class Client:
    def __init__(self, log):
        self.log, self.choices = log, len(log.outputs)
        self.version = None  # the whole answer must be that of whichever weights begin it
        self.due = self._answers(0, log.outputs)
        self.positions = dict.fromkeys(self.due, len(log.prompt))
        self.samplers = set()  # the ids of the nodes that its tokens came from
        self.pending_logprobs = list(log.pending_logprobs)
        self.scored, self.ended = bool(log.pending_logprobs), False
        self.losses = 0  # how many nodes the cluster has lost since this client's last token

    def _answers(self, version, choices):
        return {choice: true_answer(self.log.prompt, choice, self.log.max_length, version) for choice in choices}

    def take(self, item, master, node=None):
        assert not self.ended, f"{item} came after the end"
        if isinstance(item, SampledToken):
            self.samplers.add(node.id)
            if self.version is None:
                self.version, self.due = node.weights_version, self._answers(node.weights_version, self.due)
        match item:
            case SampledToken():
                expected = self.positions[item.choice], self.due[item.choice].pop(0)
                assert (item.position, item.token_id) == expected, f"{item} came when {expected} was due"
                self.positions[item.choice] += 1
                self.losses = 0
            case PromptLogprobs():
                for logprobs in item.entries:
                    assert logprobs.logprob == self.pending_logprobs.pop(0), "a logprob was lost or repeated"
            case _:
                excuses = {
                    "generation_failed": NOT_FINITE in self.log.prompt,
                    "nodes_lost": self.losses >= 3,
                    "no_node_available": self._has_no_node(master.dispatcher.registry),
                }
                assert excuses[item.code], f"a request failed without cause: {item.message}"
                self.ended = True
        self.end_if_complete()

    def _has_no_node(self, registry):
        versions = {node.info.weights_version for node in registry.available(self.log.max_length)}
        had_logprobs = self.scored and len(self.pending_logprobs) < len(self.log.prompt) - 1
        return not versions or (self.version not in versions if self.version is not None else had_logprobs)

    def end_if_complete(self):
        self.ended = self.ended or not (self.pending_logprobs or any(self.due.values()))


class Master:
    def __init__(self, world, number, settings):
        self._world, self._clock, self._tally = world, world.clock, world.tally
        self.id, self.alive = f"master-{number}", True
        select = create_selector(settings.selector, self._clock.random)
        self.dispatcher = Dispatcher(self.id, settings, NodeRegistry("config", "tokenizer"), select)
        self.clients = {}
        self._links = {}
        self._clock.every(HEARTBEAT_S, lambda: self.do(self.dispatcher.tick, self._clock.now))

    def do(self, method, *arguments):
        if not self.alive:
            return False
        method(*arguments)
        for action in self.dispatcher.take_actions():
            match action:
                case SendToNode(node, command):
                    self._links[node].command(command)
                case DeliverOutput(generation, item, node_id):
                    self._tally[getattr(item, "code", type(item).__name__)] += 1
                    self.clients[generation].take(item, self, generation.nodes.get(node_id))
                case DisconnectNode(node):
                    self._links.pop(node).close()
                    for client in self.clients.values():
                        client.losses += 1
                case KvPathDownEvent(source, target, reason):
                    self._tally["KvPathDownEvent"] += 1
                    ends = (self._world.machines[node.info.kv_address.port] for node in (source, target))
                    assert "breaking" in reason or self._world.was_faulty(*ends), "a healthy path was taken for silent"
                case PrefixCopyObserved(purpose, size_bytes):
                    self._tally[purpose] += size_bytes > 0
                case _:
                    self._tally[type(action).__name__] += 1
        return True

    def join(self, node, link):
        self._links[node] = link
        self.do(self.dispatcher.join, node)

    def on_report(self, node, report):
        self.do(self.dispatcher.on_report, node, report, self._clock.now)

    def on_probe_result(self, node, result):
        self.do(self.dispatcher.on_probe_result, node, result, self._clock.now)

    def leave(self, node):
        self.do(self.dispatcher.leave, node)

    def submit(self, log, client=None):
        client = client or Client(log)
        (generation,) = self.dispatcher.submit([log], self._clock.now)
        self.clients[generation] = client
        self.do(lambda: None)
        return generation

    def resume(self, lost, held):
        """Takes over another master's client, from the outputs that the nodes hold."""
        pending_logprobs = range(1, len(lost.log.prompt)) if lost.scored else range(0)
        log = replace(lost.log, choices=lost.choices, pending_logprobs=pending_logprobs, resumed_from=None)
        client = Client(log)
        for choice, (token_ids, node) in held.items():
            for position, token_id in enumerate(token_ids, len(log.prompt)):
                log.append(token := SampledToken(Attempt("", 0, 0), position, token_id, choice))
                client.take(token, self, node)
                log.resumed_from = node
        self._tally["tokens resumed"] += sum(len(token_ids) for token_ids, _ in held.values())
        if not client.ended:
            self.submit(log, client)

    def disconnect(self, generation):
        self.clients[generation].ended = True
        self.do(self.dispatcher.cancel, [generation])

    def meet_stop_string(self, generation, choice):
        client = self.clients[generation]
        if client.positions.get(choice, 0) > len(client.log.prompt):
            client.due[choice] = []
            client.end_if_complete()
            self.do(self.dispatcher.close_choice, generation, choice)

    @property
    def unfinished(self):
        return [generation for generation, client in self.clients.items() if not client.ended]

    def check_is_empty(self):
        assert all(generation.phase is DispatchPhase.ENDED for generation in self.clients), (
            "a complete request did not end"
        )
        assert self.dispatcher.queued == 0
        assert not any(generation.weights.routed for generation in self.clients)
        for node in self.dispatcher.registry:
            assert not node.assigned
            assert not node.incoming
            assert not node.unacknowledged_s
            assert not node.unreachable_from, f"{node.info.id} was never taken back"
            assert not node.load.draining, f"{node.info.id} never finished draining"

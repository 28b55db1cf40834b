"""A real dispatcher, and the clients who check what it delivers."""

from baton_common.protocol.messages import PromptLogprobs, SampledToken
from pd_master.cluster.registry import NodeRegistry
from pd_master.scheduling.actions import DeliverOutput, DisconnectNode, KvPathDownEvent, SendToNode
from pd_master.scheduling.dispatcher import Dispatcher
from pd_master.scheduling.phases import DispatchPhase
from pd_master.scheduling.router import create_selector
from tests.simulation.link import HEARTBEAT_S
from tests.simulation.toy import NOT_FINITE, true_answer


class Client:
    def __init__(self, log):
        self.log = log
        self.due = {choice: true_answer(log.prompt, choice, log.max_length) for choice in log.outputs}
        self.positions = dict.fromkeys(self.due, len(log.prompt))
        self.pending_logprobs = list(log.pending_logprobs)
        self.ended = False
        self.losses = 0  # how many nodes the cluster has lost since this client's last token

    def take(self, item, master):
        assert not self.ended, f"{item} came after the end"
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
                    "no_node_available": not master.dispatcher.registry.available(self.log.max_length),
                }
                assert excuses[item.code], f"a request failed without cause: {item.message}"
                self.ended = True
        self.end_if_complete()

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
                case DeliverOutput(generation, item):
                    self._tally[getattr(item, "code", type(item).__name__)] += 1
                    self.clients[generation].take(item, self)
                case DisconnectNode(node):
                    self._links.pop(node).close()
                    for client in self.clients.values():
                        client.losses += 1
                case KvPathDownEvent(source, target, reason):
                    self._tally["KvPathDownEvent"] += 1
                    ends = (self._world.machines[node.info.kv_address.port] for node in (source, target))
                    assert "breaking" in reason or self._world.was_faulty(*ends), "a healthy path was taken for silent"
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

    def submit(self, log):
        client = Client(log)
        (generation,) = self.dispatcher.submit([log], self._clock.now)
        self.clients[generation] = client
        self.do(lambda: None)
        return generation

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
        for node in self.dispatcher.registry:
            assert not node.assigned
            assert not node.incoming
            assert not node.unacknowledged_s
            assert not node.unreachable_from, f"{node.info.id} was never taken back"
            assert not node.load.draining, f"{node.info.id} never finished draining"

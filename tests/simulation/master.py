"""A real dispatcher, and the clients who check what it delivers."""

from common.messages import PromptScores, Token
from pd_master.actions import Deliver, Disconnect, KvUnreachable, Send
from pd_master.dispatcher import Dispatcher
from pd_master.phases import Phase
from pd_master.registry import Registry
from pd_master.selectors import create_selector
from tests.simulation.link import HEARTBEAT_S
from tests.simulation.toy import NOT_FINITE, true_answer


class Client:
    def __init__(self, log):
        self.log = log
        self.due = {choice: true_answer(log.prompt, choice, log.max_length) for choice in log.answers}
        self.positions = dict.fromkeys(self.due, len(log.prompt))
        self.unscored = list(log.unscored)
        self.ended = False
        self.losses = 0  # of any node, since its last token

    def take(self, item, master):
        assert not self.ended, f"{item} came after the end"
        match item:
            case Token():
                expected = self.positions[item.choice], self.due[item.choice].pop(0)
                assert (item.position, item.token_id) == expected, f"{item} came when {expected} was due"
                self.positions[item.choice] += 1
                self.losses = 0
            case PromptScores():
                for score in item.scores:
                    assert score.logprob == self.unscored.pop(0), "a score was lost or repeated"
            case _:
                excuses = {
                    "generation_failed": NOT_FINITE in self.log.prompt,
                    "nodes_lost": self.losses >= 3,
                    "no_node_available": not master.dispatcher.registry.fitting(self.log.max_length),
                }
                assert excuses[item.code], f"a request failed without cause: {item.message}"
                self.ended = True
        self.end_if_whole()

    def end_if_whole(self):
        self.ended = self.ended or not (self.unscored or any(self.due.values()))


class Master:
    def __init__(self, world, number, settings):
        self._world, self._clock, self._tally = world, world.clock, world.tally
        self.id, self.alive = f"master-{number}", True
        select = create_selector(settings.selector, self._clock.random)
        self.dispatcher = Dispatcher(self.id, settings, Registry("config", "tokenizer"), select)
        self.clients = {}
        self._links = {}
        self._clock.every(HEARTBEAT_S, lambda: self.do(self.dispatcher.tick, self._clock.now))

    def do(self, method, *arguments):
        if not self.alive:
            return False
        method(*arguments)
        for action in self.dispatcher.take_actions():
            match action:
                case Send(member, order):
                    self._links[member].order(order)
                case Deliver(generation, item):
                    self._tally[getattr(item, "code", type(item).__name__)] += 1
                    self.clients[generation].take(item, self)
                case Disconnect(member):
                    self._links.pop(member).close()
                    for client in self.clients.values():
                        client.losses += 1
                case KvUnreachable(source, target, reason):
                    self._tally["KvUnreachable"] += 1
                    ends = (self._world.machines[member.info.kv_address.port] for member in (source, target))
                    assert "breaking" in reason or self._world.was_faulty(*ends), "a sound path was taken for silent"
                case _:
                    self._tally[type(action).__name__] += 1
        return True

    def join(self, member, link):
        self._links[member] = link
        self.do(self.dispatcher.join, member)

    def hear(self, member, report):
        self.do(self.dispatcher.hear, member, report, self._clock.now)

    def hear_probe(self, member, result):
        self.do(self.dispatcher.hear_probe, member, result, self._clock.now)

    def leave(self, member):
        self.do(self.dispatcher.leave, member)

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
            client.end_if_whole()
            self.do(self.dispatcher.close, generation, choice)

    @property
    def unfinished(self):
        return [generation for generation, client in self.clients.items() if not client.ended]

    def check_is_empty(self):
        assert all(generation.phase is Phase.ENDED for generation in self.clients), "a whole answer did not end"
        assert self.dispatcher.queued == 0
        for member in self.dispatcher.registry:
            assert not member.assigned
            assert not member.incoming
            assert not member.unacknowledged_s
            assert not member.unreachable_from, f"{member.info.id} was never taken back"
            assert not member.load.draining, f"{member.info.id} never finished draining"

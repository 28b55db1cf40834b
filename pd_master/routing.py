"""Which nodes continue a token log."""

from collections import OrderedDict
from dataclasses import dataclass

from common.messages import Holding
from common.settings import LocalPrefill, RoutingSettings
from pd_master.forecast import Forecast
from pd_master.registry import Member, Registry, writers_among
from pd_master.selectors import Selector
from pd_master.token_log import TokenLog

_MAX_SESSIONS = 65536
_RECENT_LOGS = 16  # for each node


@dataclass(frozen=True)
class Route:
    writer: Member  # takes the log to its end
    prefill: Member | None = None  # computes the log so far, samples one token and hands the KV to the writer
    reading_s: float = 0.0
    holding: Holding | None = None  # the writer's

    @property
    def reader(self) -> Member:
        return self.prefill or self.writer

    @property
    def members(self) -> list[Member]:
        return [self.writer] if self.prefill is None else [self.prefill, self.writer]


@dataclass(frozen=True)
class Candidates:
    writers: list[Member]
    prefills: list[Member]

    @classmethod
    def of(cls, log: TokenLog, registry: Registry, numerics: str | None) -> "Candidates":
        """If nodes of these numerics can finish the log, they alone are asked, since they give the very same tokens."""
        # Few open-ended logs get near the limit, so any node may take one, and gives it back if it outgrows the node.
        able = registry.fitting(log.next_length if log.open_ended else log.max_length)
        alike = [member for member in able if member.info.numerics == numerics]
        prefills = [member for member in registry.fitting(log.next_length) if member.info.role == "prefill"]
        if alike:
            prefills = [member for member in prefills if member.info.numerics == numerics]
        return cls(writers_among(alike or able), prefills)


class Router:
    def __init__(self, settings: RoutingSettings, registry: Registry, select: Selector) -> None:
        self._limits = settings.limits
        self._may_read_locally = settings.local_prefill is LocalPrefill.AUTO
        self._registry = registry
        self._select = select
        self._sessions: OrderedDict[str, list[str]] = OrderedDict()  # the ids of the nodes that each last had

    def route(
        self, log: TokenLog, candidates: Candidates, *, may_hand_off: bool, vacated: bool = False
    ) -> Route | None:
        """None means that every decode node is full for now. Those that are `vacated` have room, whatever they said."""
        writers, prefills = candidates.writers, candidates.prefills if may_hand_off and log.undivided else []
        ends_at_once = log.next_length == log.max_length  # its one token leaves nothing for decode to do
        if prefills and not vacated:
            room = log.next_length, len(log.answers)
            writers = [each for each in writers if each.info.role != "decode" or each.has_room_for(*room)]
        if not writers and not ends_at_once:
            return None
        forecast = Forecast(log, self._limits, self._registry, self._sessions.get(log.session_id or "", ()))
        if prefills and ends_at_once:
            willing = [each for each in writers if each.info.role == "unified" or self._is_short(forecast, each)]
            writer, prefill = self._reader_among(list(dict.fromkeys(prefills + willing)), forecast), None
        else:
            writer, prefill = self._pair_among(writers, prefills, forecast)
        route = Route(writer, prefill, forecast.work_s(prefill or writer), forecast.holding(writer))
        self._remember(log, route, forecast)
        return route

    def _reader_among(self, members: list[Member], forecast: Forecast) -> Member:
        return self._select(members, lambda member: forecast.weighed(member, forecast.reading_cost(member)))

    def _pair_among(
        self, writers: list[Member], prefills: list[Member], forecast: Forecast
    ) -> tuple[Member, Member | None]:
        """The best prefill node is the same for every writer that it reaches, so it is chosen first.

        A decode node that none reaches would stall its streams with a long prompt, so it gets one as a last resort.
        """
        decodes = [writer for writer in writers if writer.info.role == "decode"]
        cut_off = {writer for writer in decodes if prefills and not any(each.reaches(writer) for each in prefills)}
        writers = [each for each in writers if each not in cut_off or self._is_short(forecast, each)] or writers
        prefills = [each for each in prefills if any(map(each.reaches, decodes))]
        prefill = self._reader_among(prefills, forecast) if prefills else None
        remote_cost = forecast.reading_cost(prefill) if prefill else 0.0

        def way_to(writer: Member) -> tuple[float, Member | None]:
            if prefill is None or writer.info.role != "decode" or writer in cut_off:
                return forecast.reading_cost(writer), None
            handoff_cost = remote_cost + forecast.handoff_cost(writer)
            if self._is_short(forecast, writer) and (local_cost := forecast.reading_cost(writer)) <= handoff_cost:
                return local_cost, None
            return handoff_cost, prefill

        writer = self._select(
            writers, lambda each: forecast.weighed(each, way_to(each)[0] + forecast.writing_cost(each))
        )
        _, sender = way_to(writer)
        if sender is not None and not sender.reaches(writer):
            sender = self._reader_among([each for each in prefills if each.reaches(writer)], forecast)
        return writer, sender

    def _is_short(self, forecast: Forecast, writer: Member) -> bool:
        return self._may_read_locally and forecast.is_short_on(writer)

    def _remember(self, log: TokenLog, route: Route, forecast: Forecast) -> None:
        kept = 1 - 1 / (_RECENT_LOGS * len(self._registry))
        for member in self._registry:
            member.recent_s *= kept
        route.reader.recent_s += route.reading_s
        if route.prefill is not None:
            route.writer.recent_s += forecast.handoff_cost(route.writer)
        if log.session_id:
            self._sessions.pop(log.session_id, None)
            self._sessions[log.session_id] = [member.info.id for member in route.members]
            if len(self._sessions) > _MAX_SESSIONS:
                self._sessions.popitem(last=False)

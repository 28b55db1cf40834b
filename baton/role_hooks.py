"""Every node gets the hooks of both roles, so that it can switch between them at any moment."""

from decode_node.kv_import import KvImportHook
from kv_transfer.receive.leases import LeaseTable
from kv_transfer.send.sender import KvSenderFactory
from model_engine.scheduling.scheduler import Scheduler
from node_runtime.hooks.base import StepLoopHook
from node_runtime.link.outbox import ReportOutbox
from prefill_node.kv_export import KvExportHook


def role_hooks(
    scheduler: Scheduler, senders: KvSenderFactory, leases: LeaseTable, outbox: ReportOutbox
) -> list[StepLoopHook]:
    """Returns them in the order in which they give up pages when the pool runs short."""
    return [KvExportHook(scheduler, senders, outbox.add), KvImportHook(scheduler, leases, outbox.masters)]

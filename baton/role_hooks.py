"""What every node can do, whichever role it has at the moment."""

from decode_node.kv_import import KvImportHook
from prefill_node.kv_export import KvExportHook

# In the order in which they give up pages.
ROLE_HOOKS = KvExportHook, KvImportHook

"""What every node can do, whichever role it has at the moment."""

from decode_node.arrivals import Arrivals
from prefill_node.exports import Exports

# In the order in which they give up pages.
DUTIES = Exports, Arrivals

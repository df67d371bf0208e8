"""A host whose toy blocks are split around the patch that they are given."""

from warmstart.base.errors import Unsupported
from warmstart.ops.callouts import Callout
from warmstart.torchutil.arguments import Hidden

from .toys import ToyHost


class SplittingHost(ToyHost):
    def is_adapter(self, module_name):
        return module_name == __name__

    def step_arguments(self, arguments):
        raise Unsupported("a patch runs inside the step")

    def block_arguments(self, block, arguments, exchange):
        (x, patch), _ = arguments
        # As in a real host, the callout refers back to its exchange.
        callout = exchange.add(
            Callout("the patch", lambda y, _=exchange: (patch(y),), lambda y: (y,))
        )

        def stand_in(y):
            return callout(y)[0]

        return (x, Hidden("patch", stand_in, stand_in)), {}
